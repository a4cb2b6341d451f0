# hpo 0.1.0 wrote the sweep of this name, and it may not be made anew.
data: {dataset: fashion_mnist_sample, image_size: 8}
budget: {trials: 1}
parameters: {model: "nets.py:build", epochs: 1, batch_size: 512, precision: fp32, lr: 0.03}
