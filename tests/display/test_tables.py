import io

from hpo.core.metric import Metric
from hpo.core.ranking import Ranking
from hpo.display.tables import console, leaderboard
from tests.support.invented import invented_trial


def test_a_piped_leaderboard_of_many_parameters_fits_a_wide_terminal():
    names = [f"a_parameter_{index}" for index in range(30)]
    trials = [invented_trial(0, dict.fromkeys(names, 0.5), 0.9)]
    pipe = console(text := io.StringIO())
    pipe.print(leaderboard(Ranking(trials, (Metric("val_accuracy", maximize=True),)), trials, names, pipe.width))
    assert names[0] in text.getvalue() and max(map(len, text.getvalue().splitlines())) < 150
