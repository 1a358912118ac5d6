noetl:
  target: local
  outputs:
    local:
      type: postgres
      host: 127.0.0.1
      port: "{{ env_var('PGPORT', '4566') | int }}"
      user: root
      password: "{{ env_var('NOETL_API_TOKEN', '') }}"
      dbname: dev
      schema: shop
      threads: 2
