databaseName: store
dataSources:
  ds_0:
    dataSourceClassName: com.zaxxer.hikari.HikariDataSource
    jdbcUrl: jdbc:mysql://db1.example.com:3306/store_0?useSSL=false
    username: app
    password: s3cret
  ds_1:
    jdbcUrl: jdbc:mysql://db2.example.com/store_1
    username: app
    password:
rules:
- !SHARDING
  tables:
    t_order:
      actualDataNodes: ds_${0..1}.t_order_${0..1}
      tableStrategy:
        standard: {shardingColumn: order_id, shardingAlgorithmName: orders}
      keyGenerateStrategy: {column: order_id, keyGeneratorName: flake}
    t_order_item:
      actualDataNodes: ds_$->{[0, 1]}.item_${1..2}
      tableStrategy:
        standard: {shardingColumn: order_id, shardingAlgorithmName: items}
    t_user: {}
  autoTables:
    t_log:
      actualDataSources: ds_0,ds_1
      shardingStrategy:
        standard: {shardingColumn: code, shardingAlgorithmName: hashed}
    t_band:
      shardingStrategy:
        standard: {shardingColumn: amount, shardingAlgorithmName: bands}
  bindingTables:
    - t_order,t_order_item
  defaultDatabaseStrategy:
    standard: {shardingColumn: user_id, shardingAlgorithmName: databases}
  defaultTableStrategy:
    none:
  shardingAlgorithms:
    databases:
      type: INLINE
      props:
        algorithm-expression: ds_${user_id % 2}
    orders:
      type: INLINE
      props:
        algorithm-expression: t_order_${order_id % 2}
    items:
      type: INLINE
      props:
        algorithm-expression: item_${order_id % 2 + 1}
    hashed:
      type: HASH_MOD
      props: {sharding-count: 3}
    bands:
      type: VOLUME_RANGE
      props: {range-lower: 10, range-upper: 35, sharding-volume: 10}
  keyGenerators:
    flake: {type: SNOWFLAKE}
- !BROADCAST
  tables:
    - t_address
