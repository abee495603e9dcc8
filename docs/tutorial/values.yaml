# Undo and safeguards normally ignore volumes that are less than a day old. The tutorial's are new.
undo:
  enabled: true
  volumes: {minAge: 0s}
safeguards:
  enabled: true
  minAge: 0s
