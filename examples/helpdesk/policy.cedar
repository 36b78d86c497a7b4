// A call must be in its template's scope and be permitted here.
permit (
  principal,
  action in [Action::"notes.read_ticket", Action::"notes.write_note"],
  resource == Template::"file-note"
);

@id("no-links-in-notes")
forbid (principal, action == Action::"notes.write_note", resource)
when { context.arguments.text like "*://*" };

// Holds even if some template comes to allow it.
@id("tickets-are-kept")
forbid (principal, action == Action::"notes.delete_ticket", resource);
