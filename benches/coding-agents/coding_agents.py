"""How each coding agent is pointed at a server, as docs/agents.md tells it, and kept offline."""

import json
from dataclasses import dataclass, field, replace

PORT = 8080
URL = f"http://127.0.0.1:{PORT}"


@dataclass(frozen=True)
class Agent:
    # The commands that take a question: for a new conversation, and for the latest one.
    start: str
    resume: str
    # The tool that reads a file, its argument's name, and that argument for a path.
    read: tuple[str, str, str]
    variables: dict[str, str] = field(default_factory=dict)
    # By their path in the home folder.
    files: dict[str, str] = field(default_factory=dict)


CODEX_CONFIG = f"""
model = "local"
model_provider = "llama"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[model_providers.llama]
name = "llama.cpp"
base_url = "{URL}/v1"
wire_api = "responses"
"""
CODEX = Agent(
    start="codex exec",
    resume="codex exec resume --last",
    read=("exec_command", "cmd", "cat {}"),
    files={".codex/config.toml": CODEX_CONFIG},
)

CLAUDE_CODE = Agent(
    start="claude --print",
    resume="claude --print --continue",
    read=("Read", "file_path", "{}"),
    variables={
        "ANTHROPIC_BASE_URL": URL,
        "ANTHROPIC_AUTH_TOKEN": "none",
        "ANTHROPIC_MODEL": "local",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_TELEMETRY": "1",
    },
)

OPENCODE_CONFIG = {
    "model": "llama/local",
    "share": "disabled",
    "provider": {
        "llama": {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{URL}/v1"},
            "models": {"local": {}},
        }
    },
}
OPENCODE = Agent(
    start="opencode run",
    resume="opencode run --continue",
    read=("read", "filePath", "{}"),
    variables={
        f"OPENCODE_DISABLE_{what}": "1"
        for what in ["AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS"]
    },
    files={".config/opencode/opencode.json": json.dumps(OPENCODE_CONFIG)},
)

NO_HEADER = CLAUDE_CODE.variables | {"CLAUDE_CODE_ATTRIBUTION_HEADER": "0"}
NO_GIT = NO_HEADER | {"CLAUDE_CODE_DISABLE_GIT_INSTRUCTIONS": "1"}
AGENTS = {
    "codex": CODEX,
    "opencode": OPENCODE,
    "claude": CLAUDE_CODE,
    "claude-no-header": replace(CLAUDE_CODE, variables=NO_HEADER),
    "claude-no-git": replace(CLAUDE_CODE, variables=NO_GIT),
}
