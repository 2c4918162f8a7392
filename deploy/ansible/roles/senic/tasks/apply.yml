---
- name: See which peers are up
  ansible.builtin.command: senicctl status --json
  register: senic_before
  changed_when: false
  failed_when: false

# The peers that are up are saved in a file. If they do not come back after the change, the next
# run must wait for the same peers.
- name: Note them, unless a failed run has
  ansible.builtin.copy:
    content: "{{ senic_before.stdout or '{\"peers\": []}' }}"
    dest: /run/senic-before-restart
    force: false
    mode: "0644"

- name: Read that note
  ansible.builtin.slurp:
    src: /run/senic-before-restart
  register: senic_note

# A reload fails if it holds a setting back, and the upgrade then applies that. The reload also
# brings in a new key, which an upgrade refuses.
- name: Reload
  ansible.builtin.command: senicctl reload
  register: senic_reload
  when: senic_before.rc == 0
  changed_when: true
  failed_when: false

- name: Hand the node over to a new daemon
  ansible.builtin.command: senicctl upgrade
  register: senic_upgrade
  when: senic_before.rc == 0 and ('/usr/bin/senicd' in senic_changes or senic_reload.rc != 0)
  changed_when: senic_upgrade.rc == 0
  # A restart is the remedy for these two failures alone. After any other, the play stops.
  failed_when:
    - senic_upgrade.rc != 0
    - "'too old to hand its node over' not in senic_upgrade.stderr"
    - "'a new `name` takes a restart' not in senic_upgrade.stderr"

- name: Say why this host takes a restart
  ansible.builtin.debug:
    msg: "{{ senic_upgrade.stderr }}"
  when: senic_upgrade.rc | default(0) != 0

- name: Start or restart
  ansible.builtin.systemd:
    name: senicd
    state: restarted
  when: senic_before.rc != 0 or senic_upgrade.rc | default(0) != 0

- name: Wait until those that are still listed are up again
  ansible.builtin.command: senicctl status --json
  register: senic_after
  changed_when: false
  vars:
    senic_were_up: "{{ (senic_note.content | b64decode | from_json).peers | selectattr('state', '==', 'up') | map(attribute='name') | list }}"
  until: >-
    senic_after.rc == 0 and
    (senic_after.stdout | from_json).peers | selectattr('name', 'in', senic_were_up) | selectattr('state', '!=', 'up') | list == []
  retries: "{{ senic_patience }}"
  delay: 1

- name: Note that it is done
  ansible.builtin.shell: touch /var/lib/senic-restarted && rm /run/senic-before-restart
  changed_when: true
