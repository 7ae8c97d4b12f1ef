import runpy
from pathlib import Path


def test_the_example_shows_the_damage_and_the_cure(capsys):
    runpy.run_path(Path(__file__).parents[1] / "examples" / "rotary.py", run_name="__main__")
    output = capsys.readouterr().out
    assert "\nunguarded: angles are up to 11.4 rad off" in output
    assert "\nguarded: angles are up to 0.0 rad off" in output
