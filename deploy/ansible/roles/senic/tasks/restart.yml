---
- name: See which peers are up
  ansible.builtin.command: senicctl status --json
  register: senic_before
  changed_when: false
  failed_when: false

# The peers that are up are saved in a file. If they do not come back after the restart, the next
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

- name: Restart
  ansible.builtin.systemd:
    name: senicd
    state: restarted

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
