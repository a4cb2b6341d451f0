import pytest
from sklearn.metrics import precision_recall_fscore_support

from hpo.core.trial import Evaluation
from hpo.inference.scores import class_scores, confusion_rows


def test_class_scores_equal_scikit_learns():
    confusion = [[0, 0, 5], [0, 1, 2], [1, 1, 3], [1, 3, 1], [2, 0, 4]]
    labels, predicted = ([row[side] for row in confusion for _ in range(row[2])] for side in (0, 1))
    scores = class_scores(Evaluation({}, 15, {"confusion": confusion}), list("abcde"))
    expected = zip(*precision_recall_fscore_support(labels, predicted, zero_division=0), strict=True)
    for score, row in zip(sorted(scores, key=lambda score: score.index), expected, strict=True):
        assert (score.precision or 0, score.recall or 0, score.f1, score.images) == pytest.approx(row)


def test_of_many_classes_the_matrix_keeps_those_that_are_mixed_up():
    test = Evaluation({}, 5009, {"confusion": [[index, index, 5] for index in range(1000)] + [[700, 900, 9]]})
    rows = confusion_rows(test, class_scores(test, [str(index) for index in range(1000)]))
    assert len(rows) == 20
    assert [(score.name, counts[-2:]) for score, counts in rows[-2:]] == [("700", [5, 9]), ("900", [0, 5])]
