---
- name: Join the hosts by senic
  hosts: senic
  become: true
  gather_facts: false
  roles:
    - senic
