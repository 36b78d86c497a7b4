git init --quiet
mkdir -p ~/.codex
cat >~/.codex/config.toml <<END
model_provider = "memplane"
model_providers.memplane = { name = "memplane", base_url = "$MEMPLANE_URL/v1", env_key = "MEMPLANE_API_KEY" }
check_for_update_on_startup = false
analytics.enabled = false
features.plugins = false
END
codex exec "$1"
codex exec resume --last "$2"
