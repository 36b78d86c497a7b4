# Agents on your git repositories, through mcp-server-git. Set REPOS to the folder that holds them.
tools:
  git:
    command: [python, -m, mcp_server_git]
    read_only: [git_diff_staged, git_log, git_show]

policy: policy.cedar

templates:
  commit-staged:
    description: Write the message for what is staged, and commit once a person has approved that message.
    parameters:
      repo: {type: string}
    allow:
      - tool: git.git_diff_staged
        max_calls: 1
        arguments:
          repo_path: &repo {parameter: repo, under: "${REPOS}"}
      - tool: git.git_log
        max_calls: 1
        arguments:
          repo_path: *repo
          max_count: {const: 3}
      - tool: git.git_commit
        max_calls: 1
        arguments:
          repo_path: *repo
          message: {type: string, minLength: 1, maxLength: 300}
        approval: true

  explain-commit:
    description: Answer a question about one commit. It can change nothing.
    parameters:
      repo: {type: string}
      revision: {type: string, pattern: "^(HEAD(~[0-9]{1,3})?|[0-9a-f]{7,40})$", default: HEAD}
    allow:
      - tool: git.git_show
        max_calls: 1
        arguments:
          repo_path: *repo
          revision: {parameter: revision}
