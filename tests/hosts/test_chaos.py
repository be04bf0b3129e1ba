from tests.chaos.trial import run_trial
from tests.hosts.marks import needs_namespace


@needs_namespace
def test_the_short_form_of_the_chaos_trial_finds_no_violation(postgres, tmp_path):
    result = run_trial(tmp_path, postgres, seed=1, tasks=60, hosts=4, longest_fault=10)

    assert result.violations == []
    assert {fault.split()[0] for fault in result.faults} >= {"kill", "freeze", "flush"}
