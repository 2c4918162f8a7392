---
- name: Check the variables
  ansible.builtin.assert:
    that: senic_package | length > 0 and senic_addresses is defined and senic_addresses is not string
    fail_msg: Set senic_package, and for each host a list named senic_addresses.
    quiet: true

- name: Copy the package
  ansible.builtin.copy:
    src: "{{ senic_package }}"
    dest: /var/cache/senic.deb
    mode: "0644"

# Without the policy, the package would upgrade all hosts' daemons at once.
- name: Install the package
  ansible.builtin.apt:
    deb: /var/cache/senic.deb
    policy_rc_d: 101

- name: Make the host's key
  ansible.builtin.command:
    cmd: senicctl key generate /etc/senic/senic.key
    creates: /etc/senic/senic.key

- name: Read its public key
  ansible.builtin.command: senicctl key public /etc/senic/senic.key
  register: senic_key
  changed_when: false
  check_mode: false

# A peer list that lacks a host's key would cut that host off from the cluster.
- name: Check that no host's key is missing
  ansible.builtin.assert:
    that: senic_hosts | map('extract', hostvars) | rejectattr('senic_key', 'defined') | rejectattr('senic_public_key', 'defined') | list == []
    fail_msg: Run on all of senic_hosts, or set senic_public_key for those that are left out.
    quiet: true

- name: Write the list of peers
  ansible.builtin.template:
    src: peers.toml.j2
    dest: /etc/senic/peers.toml
    mode: "0644"
  register: senic_peers

- name: Write the configuration
  ansible.builtin.template:
    src: senic.toml.j2
    dest: /etc/senic/senic.toml
    mode: "0644"

- name: Check the files
  ansible.builtin.command: senicd --config /etc/senic/senic.toml --check
  changed_when: false

# The files' change times decide what is applied, and not this run's changes, so that what an
# interrupted run left undone still happens.
- name: See what has changed since it was last applied
  ansible.builtin.command: find /usr/bin/senicd /etc/senic/senic.toml -cnewer /var/lib/senic-restarted
  register: senic_newer
  changed_when: false
  failed_when: false
  check_mode: false

- name: Decide what to apply
  ansible.builtin.set_fact:
    senic_changes: "{{ senic_newer.stdout_lines if senic_newer.rc == 0 else ['/usr/bin/senicd'] }}"

- name: Apply the list of peers
  ansible.builtin.systemd:
    name: senicd
    state: reloaded
  when: not senic_changes
  changed_when: senic_peers is changed
