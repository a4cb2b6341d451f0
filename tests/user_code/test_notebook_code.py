import subprocess
import sys

AT_A_PROMPT = """
import hpo

def build(num_classes):
    pass

hpo.run({"data": {"dataset": "fashion_mnist_sample"}, "parameters": {"model": build}})
"""


def test_a_builder_that_was_typed_at_a_prompt_is_to_be_moved_into_a_file():
    error = subprocess.run([sys.executable], input=AT_A_PROMPT, text=True, capture_output=True).stderr
    assert "Move it into a file" in error.splitlines()[-1]
