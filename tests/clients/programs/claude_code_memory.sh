export ANTHROPIC_BASE_URL=$MEMPLANE_URL ANTHROPIC_API_KEY=$MEMPLANE_API_KEY
export CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1
URL="$MEMPLANE_URL/mcp?subject=$1"
claude mcp add --transport http memory "$URL" --header "Authorization: Bearer $MEMPLANE_API_KEY"
claude -p "$2" --allowedTools mcp__memory
