tools:
  notes:
    command: [python, server.py]
    read_only: [read_ticket]

policy: policy.cedar

templates:
  # No other ticket or tool is in scope.
  file-note:
    description: Read one ticket and file one note on it.
    parameters:
      ticket: {type: string, pattern: "^T-[0-9]{1,8}$"}
    allow:
      - tool: notes.read_ticket
        max_calls: 1
        arguments:
          ticket: {parameter: ticket}
      - tool: notes.write_note
        max_calls: 1
        arguments:
          ticket: {parameter: ticket}
          text: {type: string, minLength: 1, maxLength: 300}
