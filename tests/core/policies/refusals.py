from tests.support.api import task


def refusal(api, **fields):
    return api.refused("runs/apply", {"plan": {"run_spec": task(**fields)}}).message
