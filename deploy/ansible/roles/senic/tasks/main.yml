---
# After any failure, no further host's daemon is changed.
- name: Set up the cluster
  any_errors_fatal: true
  block:
    - name: Install and configure
      ansible.builtin.import_tasks: install.yml

    # Ansible runs includes in the order in which the hosts reached them.
    - name: Keep the inventory's order
      throttle: 1
      block:
        - name: Apply the changes to one host at a time
          ansible.builtin.include_tasks: apply.yml
          loop: "{{ ansible_play_hosts }}"
          when: item == inventory_hostname and senic_changes

    - name: Start now and at each boot
      ansible.builtin.systemd:
        name: senicd
        enabled: true
        state: started
