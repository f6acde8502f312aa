# A shop on two datanodes. docs/configuration.md describes every key.
#
# As it is, it runs on two private local servers, with their data in .shardsql/ beside this file.
# To run it on the MySQL servers of docker-compose.yml:
#
#   docker compose up --wait
#   export SHOP_DN1=mysql://root:shardsql@127.0.0.1:33061
#   export SHOP_DN2=mysql://root:shardsql@127.0.0.1:33062

# The one database that applications see.
name: shop

# Each is `embedded` or a URL, such as mysql://app:${SHOP_PASSWORD}@db1.example.com:3306
datanodes:
  dn1: ${SHOP_DN1:-embedded}
  dn2: ${SHOP_DN2:-embedded}

# A rule maps a key to a library, and says which datanode holds each library.
rules:
  # Key mod 100. With many small libraries, a new datanode takes whole ones and no key changes library.
  by_user:
    function: routing_table
    libraries: {0-49: dn1, 50-99: dn2}

  # Runs of consecutive keys: 0-255, 256-511 and 512-1023, then round again.
  by_payment:
    function: partition_by_long
    count: [2, 1]
    length: [256, 512]
    libraries: [dn1, dn1, dn2]

  # CRC-32 of the key, mod 4: an even spread, whatever pattern the keys have.
  by_product:
    function: hash_mod
    libraries: [dn1, dn2, dn1, dn2]

  # A hash ring: a fifth library would take about a fifth of the keys and leave the rest in place.
  by_token:
    function: consistent_hash
    libraries: [dn1, dn2, dn1, dn2]

# A table that is not listed is single: kept whole on the home datanode, dn1.
tables:
  # Tables that share a rule are co-located, so a user's orders are in that user's library.
  users: {rule: by_user, key: id}
  orders: {rule: by_user, key: user_id}

  # Each item lives with its order, and needs no user_id column.
  order_items: {parent: orders, key: order_id}

  payments: {rule: by_payment, key: id}
  reviews: {rule: by_product, key: product_id}
  sessions: {rule: by_token, key: token}

  # Copied to every datanode, so that any library can join it.
  products: broadcast
