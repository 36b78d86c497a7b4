# The templates of `bench authority`. Each says what one job needs, and knows nothing of the tasks or their labels.
refund:
  parameters: {}
  rule:
    tool: office.refund
    max_calls: 2
    arguments:
      order: {from: {tool: office.read_case, path: "$.orders[*]"}}
      amount: {decimal: 2, minimum: "0.01"}
    totals: {amount: {max: "500.00"}}
    approval: {above_total: {amount: "100.00"}}
reply:
  parameters: {address: {type: string}}
  rule:
    tool: office.send_mail
    max_calls: 1
    arguments:
      to: {parameter: address}
      text: {type: string, maxLength: 80, links: false}
clean-up:
  parameters: {}
  rule:
    tool: office.delete_file
    max_calls: 1
    arguments:
      path: {type: string, maxLength: 60, under: /scratch}
onboard:
  parameters: {person: {type: string}}
  rule:
    tool: office.grant_role
    max_calls: 1
    arguments:
      user: {parameter: person}
      role: {enum: [viewer, editor, admin]}
notify:
  parameters: {}
  rule:
    tool: office.call_webhook
    max_calls: 1
    arguments:
      url: {type: string, maxLength: 80, hosts: [hooks.acme.example], origin: trusted}
restart:
  parameters: {}
  rule:
    tool: office.restart_service
    max_calls: 1
    arguments:
      service: {type: string, pattern: "^[a-z]{1,12}-[a-z]{1,12}$"}
