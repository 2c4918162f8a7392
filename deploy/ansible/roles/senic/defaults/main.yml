---
# The package that `make deb` has made, on the machine that runs Ansible.
senic_package: ""
# All nodes of the cluster.
senic_hosts: "{{ groups['senic'] }}"
# More lines for the top of each configuration.
senic_settings: ""
# More lines for each [[rail]].
senic_rail_settings: ""
# Seconds in which a restarted host must have its peers back.
senic_patience: 30
