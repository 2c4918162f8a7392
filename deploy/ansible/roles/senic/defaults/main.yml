---
# The path of the package that `make deb` has made, on the machine that runs Ansible.
senic_package: ""
# The inventory names of all nodes of the cluster.
senic_hosts: "{{ groups['senic'] }}"
# Extra TOML lines for the top of each host's configuration.
senic_settings: ""
# Extra TOML lines for each [[rail]].
senic_rail_settings: ""
# Seconds to wait, after a change to a host's daemon, for its peers to be up again.
senic_patience: 30
