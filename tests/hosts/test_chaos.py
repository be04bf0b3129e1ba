from tests.chaos.trial import run_trial
from tests.hosts.marks import needs_namespace


@needs_namespace
def test_the_short_form_of_the_chaos_trial_finds_no_violation(postgres, tmp_path):
    result = run_trial(tmp_path, postgres, seed=1, runs=40, hosts=3, is_short=True)

    assert result.violations == []
    assert {kind.split()[0] for kind in result.faults} >= {"kill", "freeze", "flush", "partition"}
