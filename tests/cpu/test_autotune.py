"""What `evaluate` does around the search: which configs reach the device, and in what order."""

from support import FAST, SOFTMAX, changed

TUNABLE = "SPACE = {'warps': [1, 2, 4, 8, 16, 3], 'unused': [0, 1], 'last': [0, 1]}\n" + changed(
    FAST, "run(x)", "run(x, *, warps=4, unused=0, last=0)", "(cols))", "(cols), num_warps=warps)"
)


def trials_and_timed(evaluator, source, monkeypatch, **options):
    timed, trial = [], evaluator.context.timer.trial
    monkeypatch.setattr(evaluator.context.timer, "trial", lambda *given: timed.append(given[2]) or trial(*given))
    evaluation = evaluator.bench(source, **options)
    assert evaluation.verdict == "pass", evaluation.reason
    return [each.trials for each in evaluation.shapes], timed


def test_a_config_that_fails_or_repeats_a_binary_is_never_timed(softmax, monkeypatch):
    source = changed(TUNABLE, "1, 2, 4, 8, 16, 3", "2, 4, 3", ", 'last': [0, 1]", "")
    (trials,), timed = trials_and_timed(softmax, source, monkeypatch)
    assert len(trials) == 6 and sorted(each["warps"] for each in timed) == [2, 4]
    assert all((each.failure is not None) == (each.config["warps"] == 3) for each in trials)
    assert [each.same_as["warps"] for each in trials if each.same_as] in ([2, 4], [4, 2])


def test_the_defaults_the_last_rounds_winner_and_the_neighbours_come_first(open_evaluator, tmp_path, monkeypatch):
    problem = (SOFTMAX / "problem.py").read_text()
    (tmp_path / "problem.py").write_text(changed(problem, "512}]", '512}, {"rows": 16, "cols": 500}]'))
    evaluator = open_evaluator(tmp_path, search_budget=3)
    evaluator.prepare(timed=False)
    earlier = [{"warps": 16, "last": 1, "gone": 7}, {"warps": 99, "unused": 1}]
    (one, other), _ = trials_and_timed(evaluator, TUNABLE, monkeypatch, earlier=earlier)
    assert [list(each.config.values()) for each in one[:2] + other[:2]] == [[4, 0, 0], [16, 0, 1], [4, 0, 0], [4, 1, 0]]
    winner = min((each for each in one if each.time_us), key=lambda each: each.time_us).config
    assert winner in [each.config for each in other] and len(one) == len(other) == 3
