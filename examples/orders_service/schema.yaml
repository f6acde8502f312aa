name: orders

datanodes:
  # In production: mysql://app:${ORDERS_PASSWORD}@db1.example.com
  dn1: embedded
  dn2: embedded

rules:
  by_user:
    function: routing_table
    libraries: {0-1: dn1, 2-3: dn2}

tables:
  users: {rule: by_user, key: id}
  orders: {rule: by_user, key: user_id}
