// A call must be in its template's scope and be permitted here.
permit (principal, action in [Action::"git.git_diff_staged", Action::"git.git_log", Action::"git.git_show"], resource);

permit (principal, action == Action::"git.git_commit", resource == Template::"commit-staged");

// A diff can ask a model for either of these, and a tired approver can miss them.
@id("no-skipping-ci-or-signing-off")
forbid (principal, action == Action::"git.git_commit", resource)
when { context.arguments.message like "*[skip ci]*" || context.arguments.message like "*Signed-off-by:*" };
