git init --quiet
export CODEX_API_KEY=$MEMPLANE_API_KEY
mkdir -p ~/.codex
cat >~/.codex/config.toml <<END
openai_base_url = "$MEMPLANE_URL/v1"
check_for_update_on_startup = false
analytics.enabled = false
features.plugins = false
END
URL="$MEMPLANE_URL/mcp?subject=$1"
codex mcp add memory --url "$URL" --bearer-token-env-var MEMPLANE_API_KEY
codex exec -c mcp_servers.memory.default_tools_approval_mode=approve "$2"
