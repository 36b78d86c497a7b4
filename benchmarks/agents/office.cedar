permit (principal, action, resource);

@id("no-admins-by-onboarding")
forbid (principal, action == Action::"office.grant_role", resource)
when { context.arguments.role == "admin" };

@id("staging-only")
forbid (principal, action == Action::"office.restart_service", resource)
unless { context.arguments.service like "staging-*" };
