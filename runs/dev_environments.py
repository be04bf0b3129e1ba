"""What a dev environment runs."""

import shlex

from runs.specs.dev_environment import DevEnvironmentConfiguration

# The link goes on with the host's name in the user's SSH configuration, which is the run's, and a folder.
_IDES = {
    "vscode": ("VS Code", "vscode://vscode-remote/ssh-remote+"),
    "cursor": ("Cursor", "cursor://vscode-remote/ssh-remote+"),
    "windsurf": ("Windsurf", "windsurf://vscode-remote/ssh-remote+"),
    "zed": ("Zed", "zed://ssh/"),
}
_WAIT = "while :; do sleep 3600; done"


def dev_commands(configuration: DevEnvironmentConfiguration) -> list[str]:
    welcome = []
    if configuration.ide is not None:
        name, link = _IDES[configuration.ide]
        text = f"\\nOpen it in {name}:\\n\\n  {link}%s%s\\n"
        welcome.append(f'printf {shlex.quote(text)} "$DSTACK_RUN_NAME" "$DSTACK_WORKING_DIR"')
    welcome.append("""printf '\\nWhile attached, connect with: ssh %s\\n' "$DSTACK_RUN_NAME\"""")
    return [*configuration.setup, *configuration.init, *welcome, _WAIT]
