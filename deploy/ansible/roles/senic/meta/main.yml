---
galaxy_info:
  role_name: senic
  namespace: senic
  author: The senic developers
  description: Installs senic, makes each key on its own host, and upgrades the hosts one at a time
  license: MIT
  min_ansible_version: "2.14"
  platforms:
    - name: Debian
    - name: Ubuntu
