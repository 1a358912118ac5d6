name: shop
profile: noetl
flags:
  send_anonymous_usage_stats: false
models:
  shop:
    +persist_docs: {relation: true, columns: true}
