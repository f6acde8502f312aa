- title: A shard key routes
  sql: SELECT * FROM users WHERE id = 5
  execution: route dn2/1
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
                constraint:
                  KeyConstraint:
                    domain: shard key of user
                    values:
                    - '{0}'
            sql: SELECT * FROM {db}.`users` WHERE id = {0}
            can_speculate: true

- title: A global index routes
  sql: SELECT * FROM orders WHERE id = 5
  execution: route dn1/2
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
                constraint:
                  KeyConstraint:
                    domain: global index _index_60000 of user
                    values:
                    - '{0}'
            sql: SELECT * FROM {db}.`orders` WHERE id = {0}
            can_speculate: true

- title: So does one of several columns
  sql: SELECT id FROM parts WHERE name = 'Bolt' AND 2 = kind
  execution: route dn2/2
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: part
                constraint:
                  KeyConstraint:
                    domain: global index _index_130000 of part
                    values:
                    - ({1},{0})
            sql: SELECT id FROM {db}.`parts` WHERE name = {0} AND {1} = kind
            can_speculate: true

- title: A key passes along the parent chain
  sql: SELECT part_id FROM users u JOIN orders o ON o.user_id = u.id JOIN items i ON i.order_id = o.id WHERE u.id = 5
  execution: route dn2/1
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
                constraint:
                  KeyConstraint:
                    domain: shard key of user
                    values:
                    - '{0}'
            sql: SELECT part_id FROM {db}.`users` u JOIN {db}.`orders` o ON o.user_id = u.id JOIN {db}.`items` i ON i.order_id
              = o.id WHERE u.id = {0}
            can_speculate: true

- title: A broadcast table is anywhere
  sql: SELECT * FROM kinds
  execution: route
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target: ANY
            sql: SELECT * FROM kinds

- title: Top N is merged
  sql: SELECT * FROM orders ORDER BY total DESC LIMIT 10
  execution: scatter dn1/0 dn1/2 dn2/1 dn2/3
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
            sql: SELECT * FROM {db}.`orders` ORDER BY total DESC LIMIT {0}
            can_speculate: true
    distributed:
      DistributedPlan:
        strategy:
          Scatter:
            selection:
              Selection:
                target:
                  LibraryTarget:
                    rule: user
                outputs:
                - '`id`, int'
                - '`user_id`, int'
                - '`total`, int'
                body: FROM {db}.`orders` WHERE TRUE{reduce}
                order:
                - - 2
                  - true
                limit:
                  RowLimit:
                    count: '{0}'
                can_wrap_outputs: false
                star_columns:
                - '`id`'
                - '`user_id`'
                - '`total`'
            labels:
            - id
            - user_id
            - total
        validation_sql: SELECT * FROM {db}.`orders` ORDER BY total DESC LIMIT {0}

- title: A co-located outer join stays in its libraries
  sql: SELECT name, total FROM users LEFT JOIN orders ON user_id = users.id
  execution: scatter dn1/0 dn1/2 dn2/1 dn2/3
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
            sql: SELECT name, total FROM {db}.`users` LEFT JOIN {db}.`orders` ON user_id = users.id
            can_speculate: true
    distributed:
      DistributedPlan:
        strategy:
          Scatter:
            selection:
              Selection:
                target:
                  LibraryTarget:
                    rule: user
                outputs:
                - '`users`.`name`, varchar(20)'
                - '`orders`.`total`, int'
                body: FROM {db}.`users` LEFT JOIN {db}.`orders` ON user_id = users.id WHERE TRUE{reduce}
            labels:
            - name
            - total
        validation_sql: SELECT name, total FROM {db}.`users` LEFT JOIN {db}.`orders` ON user_id = users.id

- title: Groups of the shard key are whole
  sql: SELECT user_id, AVG(total) FROM orders GROUP BY user_id HAVING COUNT(*) > 1
  execution: scatter dn1/0 dn1/2 dn2/1 dn2/3
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
            sql: SELECT user_id, AVG(total) FROM {db}.`orders` GROUP BY user_id HAVING COUNT(*) > {0}
    distributed:
      DistributedPlan:
        strategy:
          Scatter:
            selection:
              Selection:
                target:
                  LibraryTarget:
                    rule: user
                outputs:
                - '`user_id`, int'
                - AVG(total)
                body: FROM {db}.`orders` WHERE TRUE{reduce} GROUP BY _c0 HAVING COUNT(*) > {0}
                can_wrap_outputs: false
                grouped: true
            labels:
            - user_id
            - AVG(total)
        validation_sql: SELECT user_id, AVG(total) FROM {db}.`orders` GROUP BY user_id HAVING COUNT(*) > {0}

- title: So are its windows
  sql: SELECT RANK() OVER (PARTITION BY user_id ORDER BY total) FROM orders
  execution: scatter dn1/0 dn1/2 dn2/1 dn2/3
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
            sql: SELECT RANK() OVER (PARTITION BY user_id ORDER BY total) FROM {db}.`orders`
            can_speculate: true
    distributed:
      DistributedPlan:
        strategy:
          Scatter:
            selection:
              Selection:
                target:
                  LibraryTarget:
                    rule: user
                outputs:
                - RANK() OVER (PARTITION BY user_id ORDER BY total)
                body: FROM {db}.`orders` WHERE TRUE{reduce}
                star_columns:
                - '`id`'
                - '`user_id`'
                - '`total`'
            labels:
            - RANK() OVER (PARTITION BY user_id ORDER BY total)
        validation_sql: SELECT RANK() OVER (PARTITION BY user_id ORDER BY total) FROM {db}.`orders`

- title: Other groups are partial
  sql: SELECT total, AVG(id) FROM orders GROUP BY total
  execution: combine dn1/0 dn1/2 dn2/1 dn2/3
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
            sql: SELECT total, AVG(id) FROM {db}.`orders` GROUP BY total
    distributed:
      DistributedPlan:
        strategy:
          Combine:
            gathers:
            - Gather:
                name: rows0
                description: orders
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: user
                    outputs:
                    - '`total`, int'
                    - SUM(id), SUM
                    - COUNT(*), bigint, SUM
                    body: FROM {db}.`orders` WHERE TRUE{reduce}
                    groups:
                    - '`total`'
                    can_wrap_outputs: false
                columns:
                - _c0
                - _c1
                - _c2
            sql: SELECT _rows0._c0 AS `total`, (SUM(_rows0._c1) / SUM(_rows0._c2)) AS `AVG(id)` FROM {rows0} AS _rows0 GROUP
              BY _rows0._c0
            reason: its groups span libraries
        validation_sql: SELECT total, AVG(id) FROM {db}.`orders` GROUP BY total

- title: An alias named after its column does not stop that
  sql: SELECT id % 2, SUM(total) AS total FROM orders GROUP BY 1 HAVING SUM(total) > 1
  execution: combine dn1/0 dn1/2 dn2/1 dn2/3
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
            sql: SELECT id % {0}, SUM(total) AS total FROM {db}.`orders` GROUP BY {1} HAVING SUM(total) > {2}
        pinned_literals:
        - 0
        - 1
    distributed:
      DistributedPlan:
        strategy:
          Combine:
            gathers:
            - Gather:
                name: rows0
                description: orders
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: user
                    outputs:
                    - '`id`, int'
                    - SUM(total), SUM
                    body: FROM {db}.`orders` WHERE TRUE{reduce}
                    groups:
                    - id % {0}
                    can_wrap_outputs: false
                columns:
                - _c0
                - _c1
            sql: SELECT _rows0._c0 % {0} AS `id % 2`, SUM(_rows0._c1) AS total FROM {rows0} AS _rows0 GROUP BY {1} HAVING
              SUM(_rows0._c1) > {2}
            reason: its groups span libraries
        validation_sql: SELECT id % {0}, SUM(total) AS total FROM {db}.`orders` GROUP BY {1} HAVING SUM(total) > {2}

- title: Distinct integers are counted
  sql: SELECT COUNT(DISTINCT total) FROM orders
  execution: combine dn1/0 dn1/2 dn2/1 dn2/3
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
            sql: SELECT COUNT(DISTINCT total) FROM {db}.`orders`
    distributed:
      DistributedPlan:
        strategy:
          Combine:
            gathers:
            - Gather:
                name: rows0
                description: orders
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: user
                    outputs:
                    - '`total`, int'
                    body: FROM {db}.`orders` WHERE TRUE{reduce}
                    groups: []
                    can_wrap_outputs: false
                    counts_distinct: true
                columns:
                - _c0
            sql: SELECT MAX(_rows0._c0) AS `COUNT(DISTINCT total)` FROM {rows0} AS _rows0
            reason: its groups span libraries
        validation_sql: SELECT COUNT(DISTINCT total) FROM {db}.`orders`

- title: The small side is shipped without its filter's column
  sql: SELECT COUNT(*) FROM items JOIN parts ON parts.id = part_id WHERE name LIKE 'a%'
  execution: combine dn1/0 dn1/1 dn1/2 dn2/0 dn2/1 dn2/2 dn2/3
  plan:
    direct:
      Plan: {}
    distributed:
      DistributedPlan:
        strategy:
          Combine:
            gathers:
            - Gather:
                name: rows0
                description: parts
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: part
                    outputs:
                    - '`parts`.`id`, int'
                    body: FROM {db}.`parts` WHERE (name LIKE {0}){reduce}
                columns:
                - id
                join_columns:
                - 0
            - Gather:
                name: rows1
                description: items, parts
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: user
                    outputs:
                    - COUNT(*), bigint, SUM
                    body: FROM {db}.`items` JOIN {rows0} AS `parts` ON parts.id = part_id WHERE ((TRUE)){reduce}
                    groups: []
                    can_wrap_outputs: false
                    replicated:
                    - rows0
                columns:
                - _c0
                semi_joins:
                - SemiJoinFilter:
                    column: '`items`.`part_id`'
                    type: int
                    gather: rows0
                    position: 0
                    table_rows: 500000
            sql: SELECT CAST(COALESCE(SUM(_rows0._c0), 0) AS SIGNED) AS `COUNT(*)` FROM {rows1} AS _rows0 WHERE (TRUE)
            reason: its groups span libraries
        validation_sql: SELECT COUNT(*) FROM {db}.`items` JOIN {db}.`parts` ON parts.id = part_id WHERE name LIKE {0}

- title: An outer join from a broadcast table is combined
  sql: SELECT kinds.id, name FROM kinds LEFT JOIN parts ON kind = kinds.id
  execution: combine dn1/1 dn2/0 dn2/2
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: part
            sql: SELECT kinds.id, name FROM kinds LEFT JOIN {db}.`parts` ON kind = kinds.id
    distributed:
      DistributedPlan:
        strategy:
          Combine:
            gathers:
            - Gather:
                name: rows0
                description: kinds
                selection:
                  Selection:
                    target: ANY
                    outputs:
                    - '`kinds`.`id`, int'
                    body: FROM kinds WHERE TRUE{reduce}
                columns:
                - id
                join_columns:
                - 0
            - Gather:
                name: rows1
                description: parts
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: part
                    outputs:
                    - '`parts`.`kind`, int'
                    - '`parts`.`name`, varchar(20)'
                    body: FROM {db}.`parts` WHERE TRUE{reduce}
                columns:
                - kind
                - name
                join_columns:
                - 0
            sql: SELECT kinds.id, name FROM {rows0} AS `kinds` LEFT JOIN {rows1} AS `parts` ON kind = kinds.id
            reason: no table can stay in its libraries
        validation_sql: SELECT kinds.id, name FROM {db}.`kinds` LEFT JOIN {db}.`parts` ON kind = kinds.id

- title: Keys of the small side reduce the large one
  sql: SELECT name, order_id FROM parts LEFT JOIN items ON part_id = parts.id WHERE kind = 1
  execution: combine dn1/0 dn1/1 dn1/2 dn2/0 dn2/1 dn2/2 dn2/3
  plan:
    direct:
      Plan: {}
    distributed:
      DistributedPlan:
        strategy:
          Combine:
            gathers:
            - Gather:
                name: rows0
                description: parts
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: part
                    outputs:
                    - '`parts`.`id`, int'
                    - '`parts`.`name`, varchar(20)'
                    body: FROM {db}.`parts` WHERE (kind = {0}){reduce}
                columns:
                - id
                - name
                join_columns:
                - 0
            - Gather:
                name: rows1
                description: items
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: user
                    outputs:
                    - '`items`.`order_id`, int'
                    - '`items`.`part_id`, int'
                    body: FROM {db}.`items` WHERE TRUE{reduce}
                columns:
                - order_id
                - part_id
                semi_joins:
                - SemiJoinFilter:
                    column: '`items`.`part_id`'
                    type: int
                    gather: rows0
                    position: 0
                    output_index: 1
                    table_rows: 500000
                join_columns:
                - 1
            sql: SELECT name, order_id FROM {rows0} AS `parts` LEFT JOIN {rows1} AS `items` ON part_id = parts.id WHERE
              (TRUE)
            reason: its tables are not co-located
        validation_sql: SELECT name, order_id FROM {db}.`parts` LEFT JOIN {db}.`items` ON part_id = parts.id WHERE kind
          = {0}

- title: EXISTS needs one row
  sql: SELECT EXISTS (SELECT 1 FROM orders WHERE total > 0)
  execution: combine dn1/0 dn1/2 dn2/1 dn2/3
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
            sql: SELECT EXISTS (SELECT {0} FROM {db}.`orders` WHERE total > {1}) AS `EXISTS (SELECT 1 FROM orders WHERE
              total > 0)`
        pinned_literals:
        - 0
        - 1
    distributed:
      DistributedPlan:
        strategy:
          Combine:
            gathers:
            - Gather:
                name: rows0
                description: orders
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: user
                    outputs:
                    - '{0}'
                    body: FROM {db}.`orders` WHERE (total > {1}){reduce}
                    limit:
                      RowLimit:
                        count: '1'
                    can_wrap_outputs: false
                    star_columns:
                    - '`id`'
                    - '`user_id`'
                    - '`total`'
                columns:
                - _c0
            sql: SELECT EXISTS (SELECT _c0 AS `1` FROM {rows0} AS _rows) AS `EXISTS (SELECT 1 FROM orders WHERE total >
              0)`
            reason: no table can stay in its libraries
        validation_sql: SELECT EXISTS (SELECT {0} FROM {db}.`orders` WHERE total > {1}) AS `EXISTS (SELECT 1 FROM orders
          WHERE total > 0)`

- title: GROUP_CONCAT needs the rows
  sql: SELECT GROUP_CONCAT(name) FROM users
  execution: combine dn1/0 dn1/2 dn2/1 dn2/3
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
            sql: SELECT GROUP_CONCAT(name) FROM {db}.`users`
    distributed:
      DistributedPlan:
        strategy:
          Combine:
            gathers:
            - Gather:
                name: rows0
                description: users
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: user
                    outputs:
                    - '`name`, varchar(20)'
                    body: FROM {db}.`users` WHERE TRUE{reduce}
                columns:
                - _c0
            sql: SELECT GROUP_CONCAT(_rows0._c0) AS `GROUP_CONCAT(name)` FROM {rows0} AS _rows0
            reason: its groups span libraries
        validation_sql: SELECT GROUP_CONCAT(name) FROM {db}.`users`

- title: An IN list is divided among its libraries
  sql: SELECT name FROM users WHERE id IN (1, 2, 5)
  execution: scatter dn1/2 dn2/1
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
                constraint:
                  KeyConstraint:
                    domain: shard key of user
                    slot: 0
                key_lists:
                - KeyConstraint:
                    domain: shard key of user
                    slot: 0
            sql: SELECT name FROM {db}.`users` WHERE id IN {0}
            can_speculate: true
    distributed:
      DistributedPlan:
        strategy:
          Scatter:
            selection:
              Selection:
                target:
                  LibraryTarget:
                    rule: user
                    constraint:
                      KeyConstraint:
                        domain: shard key of user
                        slot: 0
                    key_lists:
                    - KeyConstraint:
                        domain: shard key of user
                        slot: 0
                outputs:
                - '`name`, varchar(20)'
                body: FROM {db}.`users` WHERE (id IN {0}){reduce}
                star_columns:
                - '`id`'
                - '`name`'
            labels:
            - name
        validation_sql: SELECT name FROM {db}.`users` WHERE id IN {0}

- title: Keys joined by OR select their libraries
  sql: SELECT name FROM users WHERE id = 1 OR id = 6
  execution: scatter dn1/2 dn2/1
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
                constraint:
                  AnyOf:
                    parts:
                    - KeyConstraint:
                        domain: shard key of user
                        values:
                        - '{0}'
                    - KeyConstraint:
                        domain: shard key of user
                        values:
                        - '{1}'
            sql: SELECT name FROM {db}.`users` WHERE id = {0} OR id = {1}
            can_speculate: true
    distributed:
      DistributedPlan:
        strategy:
          Scatter:
            selection:
              Selection:
                target:
                  LibraryTarget:
                    rule: user
                    constraint:
                      AnyOf:
                        parts:
                        - KeyConstraint:
                            domain: shard key of user
                            values:
                            - '{0}'
                        - KeyConstraint:
                            domain: shard key of user
                            values:
                            - '{1}'
                outputs:
                - '`name`, varchar(20)'
                body: FROM {db}.`users` WHERE (id = {0} OR id = {1}){reduce}
                star_columns:
                - '`id`'
                - '`name`'
            labels:
            - name
        validation_sql: SELECT name FROM {db}.`users` WHERE id = {0} OR id = {1}

- title: A range selects libraries under a range rule
  sql: SELECT id FROM events WHERE day BETWEEN 6 AND 30
  execution: scatter dn2/1 dn2/2
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: day
                constraint:
                  RangeConstraint:
                    domain: shard key of day
                    low: '{0}'
                    high: '{1}'
                parts:
                  PartTarget:
                    tables:
                    - events
            sql: SELECT id FROM {db}.{part200002} AS `events` WHERE day BETWEEN {0} AND {1}
            can_speculate: true
    distributed:
      DistributedPlan:
        strategy:
          Scatter:
            selection:
              Selection:
                target:
                  LibraryTarget:
                    rule: day
                    constraint:
                      RangeConstraint:
                        domain: shard key of day
                        low: '{0}'
                        high: '{1}'
                    parts:
                      PartTarget:
                        tables:
                        - events
                outputs:
                - '`id`, int'
                body: FROM {db}.{part200002} AS `events` WHERE (day BETWEEN {0} AND {1}){reduce}
                star_columns:
                - '`day`'
                - '`id`'
            labels:
            - id
        validation_sql: SELECT id FROM {db}.`events` WHERE day BETWEEN {0} AND {1}

- title: A split key selects one part
  sql: SELECT day FROM events WHERE day = 7 AND id = 3
  execution: route dn2/1
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: day
                constraint:
                  KeyConstraint:
                    domain: shard key of day
                    values:
                    - '{0}'
                parts:
                  PartTarget:
                    tables:
                    - events
                    constraint:
                      KeyConstraint:
                        domain: split key of ('routing_table', [('pins', frozendict())], 2, False, False)
                        values:
                        - '{1}'
            sql: SELECT day FROM {db}.{part200002} AS `events` WHERE day = {0} AND id = {1}
            can_speculate: true
    distributed:
      DistributedPlan:
        strategy:
          Scatter:
            selection:
              Selection:
                target:
                  LibraryTarget:
                    rule: day
                    constraint:
                      KeyConstraint:
                        domain: shard key of day
                        values:
                        - '{0}'
                    parts:
                      PartTarget:
                        tables:
                        - events
                        constraint:
                          KeyConstraint:
                            domain: split key of ('routing_table', [('pins', frozendict())], 2, False, False)
                            values:
                            - '{1}'
                outputs:
                - '`day`, int'
                body: FROM {db}.{part200002} AS `events` WHERE (day = {0} AND id = {1}){reduce}
                star_columns:
                - '`day`'
                - '`id`'
            labels:
            - day
        validation_sql: SELECT day FROM {db}.`events` WHERE day = {0} AND id = {1}

- title: A single table is on the home datanode
  sql: SELECT * FROM settings WHERE id = 1
  execution: route
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target: HOME
            sql: SELECT * FROM settings WHERE id = {0}

- title: A locking read routes
  sql: SELECT total FROM orders WHERE user_id = 5 FOR UPDATE
  execution: route dn2/1
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
                constraint:
                  KeyConstraint:
                    domain: shard key of user
                    values:
                    - '{0}'
            sql: SELECT total FROM {db}.`orders` WHERE user_id = {0} FOR UPDATE
            can_speculate: true
        lock_clause: FOR UPDATE

- title: SKIP LOCKED with LIMIT locks only the returned rows
  sql: SELECT id FROM orders ORDER BY id LIMIT 2 FOR UPDATE SKIP LOCKED
  execution: scatter dn1/0 dn1/2 dn2/1 dn2/3
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
            sql: SELECT id FROM {db}.`orders` ORDER BY id LIMIT {0} FOR UPDATE SKIP LOCKED
            can_speculate: true
        lock_clause: FOR UPDATE SKIP LOCKED
    distributed:
      DistributedPlan:
        strategy:
          Scatter:
            selection:
              Selection:
                target:
                  LibraryTarget:
                    rule: user
                outputs:
                - '`id`, int'
                body: FROM {db}.`orders` WHERE TRUE{reduce}
                order:
                - - 0
                  - false
                limit:
                  RowLimit:
                    count: '{0}'
                lock: FOR UPDATE SKIP LOCKED
                can_wrap_outputs: false
                star_columns:
                - '`id`'
                - '`user_id`'
                - '`total`'
            labels:
            - id
            skip_locked:
              SkipLockedPlan:
                identity:
                - '`orders`.`id`, int'
                body: FROM {db}.`orders` AS `orders` WHERE TRUE{reduce}
        validation_sql: SELECT id FROM {db}.`orders` ORDER BY id LIMIT {0} FOR UPDATE SKIP LOCKED

- title: OFFSET is applied after the merge
  sql: SELECT id FROM users ORDER BY id LIMIT 5 OFFSET 10
  execution: scatter dn1/0 dn1/2 dn2/1 dn2/3
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
            sql: SELECT id FROM {db}.`users` ORDER BY id LIMIT {0} OFFSET {1}
            can_speculate: true
    distributed:
      DistributedPlan:
        strategy:
          Scatter:
            selection:
              Selection:
                target:
                  LibraryTarget:
                    rule: user
                outputs:
                - '`id`, int'
                body: FROM {db}.`users` WHERE TRUE{reduce}
                order:
                - - 0
                  - false
                limit:
                  RowLimit:
                    count: '{0}'
                    offset: '{1}'
                can_wrap_outputs: false
                star_columns:
                - '`id`'
                - '`name`'
            labels:
            - id
            indexed_order: true
        validation_sql: SELECT id FROM {db}.`users` ORDER BY id LIMIT {0} OFFSET {1}

- title: A view is replaced by its query
  sql: SELECT * FROM spending WHERE user_id = 5
  execution: route dn2/1
  plan:
    direct:
      Plan:
        strategy:
          Rewrite:
            sql: SELECT * FROM (select `orders`.`user_id` AS `user_id`,sum(`orders`.`total`) AS `total` from `orders` group
              by `orders`.`user_id`) AS `spending` WHERE user_id = {0}

- title: A union is combined
  sql: SELECT name FROM users UNION SELECT name FROM parts
  execution: combine dn1/0 dn1/1 dn1/2 dn2/0 dn2/1 dn2/2 dn2/3
  plan:
    direct:
      Plan: {}
    distributed:
      DistributedPlan:
        strategy:
          Combine:
            gathers:
            - Gather:
                name: rows1
                description: parts
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: part
                    outputs:
                    - '`name`, varchar(20)'
                    body: FROM {db}.`parts` WHERE TRUE{reduce}
                columns:
                - _c0
            - Gather:
                name: rows0
                description: users
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: user
                    outputs:
                    - '`name`, varchar(20)'
                    body: FROM {db}.`users` WHERE TRUE{reduce}
                columns:
                - _c0
            sql: SELECT _rows0._c0 AS `name` FROM {rows0} AS _rows0 UNION SELECT _rows29._c0 AS `name` FROM {rows1} AS _rows29
            reason: it is a set operation
        validation_sql: SELECT name FROM {db}.`users` UNION SELECT name FROM {db}.`parts`

- title: A window across libraries is combined
  sql: SELECT id, RANK() OVER (ORDER BY total) FROM orders
  execution: combine dn1/0 dn1/2 dn2/1 dn2/3
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
            sql: SELECT id, RANK() OVER (ORDER BY total) FROM {db}.`orders`
            can_speculate: true
    distributed:
      DistributedPlan:
        strategy:
          Combine:
            gathers:
            - Gather:
                name: rows0
                description: orders
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: user
                    outputs:
                    - '`id`, int'
                    - '`total`, int'
                    body: FROM {db}.`orders` WHERE TRUE{reduce}
                columns:
                - _c0
                - _c1
            sql: SELECT _rows0._c0 AS `id`, RANK() OVER (ORDER BY _rows0._c1) AS `RANK() OVER (ORDER BY total)` FROM {rows0}
              AS _rows0
            reason: a window spans libraries
        validation_sql: SELECT id, RANK() OVER (ORDER BY total) FROM {db}.`orders`

- title: A subquery on another rule is gathered
  sql: SELECT name FROM users WHERE id IN (SELECT kind FROM parts)
  execution: scatter dn1/0 dn1/1 dn1/2 dn2/0 dn2/1 dn2/2 dn2/3
  plan:
    direct:
      Plan: {}
    distributed:
      DistributedPlan:
        strategy:
          Scatter:
            gathers:
            - Gather:
                name: rows0
                description: parts
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: part
                    outputs:
                    - '`kind`, int'
                    body: FROM {db}.`parts` WHERE TRUE{reduce}
                columns:
                - _c0
                join_columns:
                - 0
            selection:
              Selection:
                target:
                  LibraryTarget:
                    rule: user
                outputs:
                - '`name`, varchar(20)'
                body: FROM {db}.`users` WHERE (id IN (SELECT _rows36._c0 AS `kind` FROM {rows0} AS _rows36)){reduce}
                replicated:
                - rows0
                star_columns:
                - '`id`'
                - '`name`'
            labels:
            - name
        validation_sql: SELECT name FROM {db}.`users` WHERE id IN (SELECT kind FROM {db}.`parts`)

- title: A common table expression is gathered
  sql: WITH t AS (SELECT total, COUNT(*) n FROM orders GROUP BY total) SELECT MAX(n) FROM t
  execution: combine dn1/0 dn1/2 dn2/1 dn2/3
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
            sql: WITH t AS (SELECT total, COUNT(*) n FROM {db}.`orders` GROUP BY total) SELECT MAX(n) FROM t
    distributed:
      DistributedPlan:
        strategy:
          Combine:
            gathers:
            - Gather:
                name: rows0
                description: orders
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: user
                    outputs:
                    - '`total`, int'
                    - COUNT(*), bigint, SUM
                    body: FROM {db}.`orders` WHERE TRUE{reduce}
                    groups:
                    - '`total`'
                    can_wrap_outputs: false
                columns:
                - _c0
                - _c1
                join_columns:
                - 0
            sql: ' SELECT MAX(n) FROM (SELECT _rows11._c0 AS `total`, CAST(COALESCE(SUM(_rows11._c1), 0) AS SIGNED) n FROM
              {rows0} AS _rows11 GROUP BY _rows11._c0) AS `t`'
            reason: no table can stay in its libraries
        validation_sql: WITH t AS (SELECT total, COUNT(*) n FROM {db}.`orders` GROUP BY total) SELECT MAX(n) FROM t

- title: SELECT INTO sets its variable on one server
  sql: SELECT MAX(total) INTO @highest FROM orders
  execution: combine dn1/0 dn1/2 dn2/1 dn2/3
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
            sql: SELECT MAX(total) INTO @highest FROM {db}.`orders`
        effects:
          SideEffects:
            variables:
            - '@highest'
    distributed:
      DistributedPlan:
        strategy:
          Combine:
            gathers:
            - Gather:
                name: rows0
                description: orders
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: user
                    outputs:
                    - MAX(total), MAX
                    body: FROM {db}.`orders` WHERE TRUE{reduce}
                    groups: []
                    can_wrap_outputs: false
                columns:
                - _c0
            sql: SELECT MAX(_rows0._c0) AS `MAX(total)` INTO @highest FROM {rows0} AS _rows0
            reason: its groups span libraries
        validation_sql: SELECT MAX(total)  FROM {db}.`orders`

- title: An INSERT of one row goes to its library
  sql: INSERT INTO users VALUES (1001, 'a')
  execution: route dn2/1
  plan:
    direct:
      Plan:
        strategy:
          Distribute:
            table: users
            verb: INSERT INTO
            columns:
            - id
            - name
            fails_on_duplicate: true
        is_write: true
        lock_clause: FOR SHARE
    distributed:
      DistributedPlan:
        strategy:
          StagedInsert:
            table: users
            verb: INSERT INTO
            body: VALUES {rows}
            fails_on_duplicate: true
            reason: only a server can tell its rows' keys
            columns:
            - id
            - name

- title: An INSERT of several rows is distributed
  sql: INSERT INTO users VALUES (1001, 'a'), (1002, 'b')
  execution: route dn1/2 dn2/1
  plan:
    direct:
      Plan:
        strategy:
          Distribute:
            table: users
            verb: INSERT INTO
            columns:
            - id
            - name
            fails_on_duplicate: true
        is_write: true
        lock_clause: FOR SHARE
    distributed:
      DistributedPlan:
        strategy:
          StagedInsert:
            table: users
            verb: INSERT INTO
            body: VALUES {rows}
            fails_on_duplicate: true
            reason: only a server can tell its rows' keys
            columns:
            - id
            - name

- title: An INSERT maintains a global index
  sql: INSERT INTO orders VALUES (5001, 5, 1)
  execution: route dn2/1
  plan:
    direct:
      Plan:
        strategy:
          Distribute:
            table: orders
            verb: INSERT INTO
            columns:
            - id
            - user_id
            - total
            fails_on_duplicate: true
        is_write: true
        lock_clause: FOR SHARE
    distributed:
      DistributedPlan:
        strategy:
          StagedInsert:
            table: orders
            verb: INSERT INTO
            body: VALUES {rows}
            fails_on_duplicate: true
            reason: it can change a shard key, a global index or a foreign key that the router keeps
            columns:
            - id
            - user_id
            - total

- title: A child row goes to its parent's library
  sql: INSERT INTO items VALUES (5, 1)
  execution: route dn1/2
  plan:
    direct:
      Plan:
        strategy:
          Distribute:
            table: items
            verb: INSERT INTO
            columns:
            - order_id
            - part_id
            fails_on_duplicate: true
        is_write: true
        lock_clause: FOR SHARE
    distributed:
      DistributedPlan:
        strategy:
          StagedInsert:
            table: items
            verb: INSERT INTO
            body: VALUES {rows}
            fails_on_duplicate: true
            reason: only a server can tell its rows' keys
            columns:
            - order_id
            - part_id

- title: An INSERT with a computed key is staged
  sql: INSERT INTO users VALUES (1000 + 1, 'a')
  execution: staged
  plan:
    direct:
      Plan:
        strategy:
          Distribute:
            table: users
            verb: INSERT INTO
            columns:
            - id
            - name
            rows:
            - - '{0} + {1}'
              - '{2}'
            fails_on_duplicate: true
        is_write: true
        lock_clause: FOR SHARE
    distributed:
      DistributedPlan:
        strategy:
          StagedInsert:
            table: users
            verb: INSERT INTO
            body: VALUES ({0} + {1}, {2})
            fails_on_duplicate: true
            reason: only a server can tell its rows' keys
            columns:
            - id
            - name
            rows:
            - ({0} + {1}, {2})

- title: INSERT SELECT is staged
  sql: INSERT INTO users SELECT id + 1000, name FROM parts
  execution: staged dn1/1 dn2/0 dn2/2
  plan:
    direct:
      Plan:
        pinned_literals:
        - 0
        is_write: true
        lock_clause: FOR SHARE
    distributed:
      DistributedPlan:
        strategy:
          StagedInsert:
            gathers:
            - Gather:
                name: rows0
                description: parts
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: part
                    outputs:
                    - '`id`, int'
                    - '`name`, varchar(20)'
                    body: FROM {db}.`parts` WHERE TRUE{reduce}
                    lock: FOR SHARE
                columns:
                - _c0
                - _c1
            table: users
            verb: INSERT INTO
            body: SELECT _rows18._c0 + {0} AS `id + 1000`, _rows18._c1 AS `name` FROM {rows0} AS _rows18
            fails_on_duplicate: true
            reason: only a server can tell its rows' keys
            columns:
            - id
            - name
        validation_sql: EXPLAIN INSERT INTO {db}.`users` SELECT id + {0}, name FROM {db}.`parts`

- title: An upsert by the shard key is distributed
  sql: INSERT INTO users VALUES (1, 'a') ON DUPLICATE KEY UPDATE name = 'b'
  execution: route dn2/1
  plan:
    direct:
      Plan:
        strategy:
          Distribute:
            table: users
            verb: INSERT INTO
            columns:
            - id
            - name
            suffix: ' ON DUPLICATE KEY UPDATE name = {0}'
        is_write: true
        lock_clause: FOR SHARE
    distributed:
      DistributedPlan:
        strategy:
          StagedInsert:
            table: users
            verb: INSERT INTO
            body: VALUES {rows}
            on_duplicate: ' ON DUPLICATE KEY UPDATE name = {0}'
            reason: only a server can tell its rows' keys
            columns:
            - id
            - name

- title: An upsert by a global index is staged
  sql: INSERT INTO parts VALUES (2, 2, 'bolt') ON DUPLICATE KEY UPDATE name = 'nut'
  execution: staged
  plan:
    direct:
      Plan:
        is_write: true
        lock_clause: FOR SHARE
    distributed:
      DistributedPlan:
        strategy:
          StagedInsert:
            table: parts
            verb: INSERT INTO
            body: VALUES {rows}
            on_duplicate: ' ON DUPLICATE KEY UPDATE name = {0}'
            reason: it can change a shard key, a global index or a foreign key that the router keeps
            columns:
            - id
            - kind
            - name
            needs_intermediate_states: true

- title: REPLACE with a global index is staged
  sql: REPLACE INTO parts VALUES (2, 2, 'bolt')
  execution: staged
  plan:
    direct:
      Plan:
        is_write: true
        lock_clause: FOR SHARE
    distributed:
      DistributedPlan:
        strategy:
          StagedInsert:
            table: parts
            verb: REPLACE INTO
            body: VALUES {rows}
            reason: it can change a shard key, a global index or a foreign key that the router keeps
            columns:
            - id
            - kind
            - name

- title: An INSERT into a broadcast table goes to every datanode
  sql: INSERT INTO kinds VALUES (1)
  execution: route
  plan:
    direct:
      Plan:
        strategy:
          Distribute:
            table: kinds
            verb: INSERT INTO
            columns:
            - id
            fails_on_duplicate: true
        is_write: true
        lock_clause: FOR SHARE
    distributed:
      DistributedPlan:
        strategy:
          StagedInsert:
            table: kinds
            verb: INSERT INTO
            body: VALUES {rows}
            fails_on_duplicate: true
            reason: every copy must get the same rows
            columns:
            - id

- title: An INSERT into a single table goes to the home datanode
  sql: INSERT INTO settings (value) VALUES ('a')
  execution: route
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target: HOME
            sql: INSERT INTO settings (value) VALUES {rows}
            is_write: true
        effects:
          SideEffects:
            insert_id: true
        is_write: true
        lock_clause: FOR SHARE

- title: An UPDATE by the shard key routes
  sql: UPDATE users SET name = 'a' WHERE id = 5
  execution: route dn2/1
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
                constraint:
                  KeyConstraint:
                    domain: shard key of user
                    values:
                    - '{1}'
            sql: UPDATE {db}.`users` SET name = {0} WHERE id = {1}
            is_write: true
            can_scatter: true
            can_speculate: true
            ends_with_where: true
        is_write: true
        lock_clause: FOR UPDATE

- title: An UPDATE by a global index routes
  sql: UPDATE orders SET total = total + 1 WHERE id = 5
  execution: route dn1/2
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
                constraint:
                  KeyConstraint:
                    domain: global index _index_60000 of user
                    values:
                    - '{1}'
            sql: UPDATE {db}.`orders` SET total = total + {0} WHERE id = {1}
            is_write: true
            can_scatter: true
            can_speculate: true
            ends_with_where: true
        is_write: true
        lock_clause: FOR UPDATE

- title: An UPDATE without a key is scattered
  sql: UPDATE orders SET total = 2 WHERE total > 1
  execution: scatter dn1/0 dn1/2 dn2/1 dn2/3
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
            sql: UPDATE {db}.`orders` SET total = {0} WHERE total > {1}
            is_write: true
            can_scatter: true
            can_speculate: true
            ends_with_where: true
        is_write: true
        lock_clause: FOR UPDATE
    distributed:
      DistributedPlan:
        strategy:
          StagedWrite:
            gathers:
            - Gather:
                name: rows0
                description: orders
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: user
                    outputs:
                    - '`orders`.`id`, int'
                    - '`orders`.`user_id`, int'
                    - '`orders`.`total`, int'
                    - '{library}, bigint'
                    body: FROM {db}.`orders` WHERE (total > {1}){reduce}
                    lock: FOR UPDATE
                columns:
                - id
                - user_id
                - total
                - _library
            targets:
            - - orders
              - rows0
            sql: UPDATE {rows0} SET total = {0} WHERE total > {1}
            reason: which rows it writes depends on other libraries
            constants:
            - - total
              - '{0}'
        validation_sql: EXPLAIN UPDATE {db}.`orders` SET total = {0} WHERE total > {1}

- title: An UPDATE of the shard key is staged
  sql: UPDATE orders SET user_id = 6 WHERE id = 5
  execution: staged dn1/2
  plan:
    direct:
      Plan:
        is_write: true
        lock_clause: FOR UPDATE
    distributed:
      DistributedPlan:
        strategy:
          StagedWrite:
            gathers:
            - Gather:
                name: rows0
                description: orders
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: user
                        constraint:
                          KeyConstraint:
                            domain: global index _index_60000 of user
                            values:
                            - '{1}'
                    outputs:
                    - '`orders`.`id`, int'
                    - '`orders`.`user_id`, int'
                    - '`orders`.`total`, int'
                    - '{library}, bigint'
                    body: FROM {db}.`orders` WHERE (id = {1}){reduce}
                    lock: FOR UPDATE
                columns:
                - id
                - user_id
                - total
                - _library
            targets:
            - - orders
              - rows0
            sql: UPDATE {rows0} SET user_id = {0} WHERE id = {1}
            reason: it can change a shard key, a global index or a foreign key that the router keeps
            constants:
            - - user_id
              - '{0}'
        validation_sql: EXPLAIN UPDATE {db}.`orders` SET user_id = {0} WHERE id = {1}

- title: An UPDATE of a global index key is staged
  sql: UPDATE parts SET name = CONCAT(name, 's') WHERE id = 1
  execution: staged dn2/2
  plan:
    direct:
      Plan:
        is_write: true
        lock_clause: FOR UPDATE
    distributed:
      DistributedPlan:
        strategy:
          StagedWrite:
            gathers:
            - Gather:
                name: rows0
                description: parts
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: part
                        constraint:
                          KeyConstraint:
                            domain: shard key of part
                            values:
                            - '{1}'
                    outputs:
                    - '`parts`.`id`, int'
                    - '`parts`.`kind`, int'
                    - '`parts`.`name`, varchar(20)'
                    - '{library}, bigint'
                    body: FROM {db}.`parts` WHERE (id = {1}){reduce}
                    lock: FOR UPDATE
                columns:
                - id
                - kind
                - name
                - _library
            targets:
            - - parts
              - rows0
            sql: UPDATE {rows0} SET name = CONCAT(name, {0}) WHERE id = {1}
            reason: it can change a shard key, a global index or a foreign key that the router keeps
        validation_sql: EXPLAIN UPDATE {db}.`parts` SET name = CONCAT(name, {0}) WHERE id = {1}

- title: An UPDATE with LIMIT is staged
  sql: UPDATE orders SET total = 2 ORDER BY id LIMIT 3
  execution: staged dn1/0 dn1/2 dn2/1 dn2/3
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
            sql: UPDATE {db}.`orders` SET total = {0} ORDER BY id LIMIT {1}
            is_write: true
            can_speculate: true
        is_write: true
        lock_clause: FOR UPDATE
    distributed:
      DistributedPlan:
        strategy:
          StagedWrite:
            gathers:
            - Gather:
                name: rows0
                description: orders
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: user
                    outputs:
                    - '`orders`.`id`, int'
                    - '`orders`.`user_id`, int'
                    - '`orders`.`total`, int'
                    - '{library}, bigint'
                    - id, int
                    body: FROM {db}.`orders` WHERE TRUE{reduce}
                    order:
                    - - 4
                      - false
                    limit:
                      RowLimit:
                        count: '{1}'
                    lock: FOR UPDATE
                    can_wrap_outputs: false
                columns:
                - id
                - user_id
                - total
                - _library
            targets:
            - - orders
              - rows0
            sql: UPDATE {rows0} SET total = {0} ORDER BY id LIMIT {1}
            reason: which rows it writes depends on other libraries
        validation_sql: EXPLAIN UPDATE {db}.`orders` SET total = {0} ORDER BY id LIMIT {1}

- title: A co-located multi-table UPDATE routes
  sql: UPDATE orders JOIN users ON users.id = user_id SET total = 2 WHERE users.id = 5
  execution: route dn2/1
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
                constraint:
                  KeyConstraint:
                    domain: shard key of user
                    values:
                    - '{1}'
            sql: UPDATE {db}.`orders` JOIN {db}.`users` ON users.id = user_id SET total = {0} WHERE users.id = {1}
            is_write: true
            can_scatter: true
            can_speculate: true
            ends_with_where: true
        is_write: true
        lock_clause: FOR UPDATE

- title: A multi-table UPDATE across rules is staged
  sql: UPDATE users JOIN parts ON parts.id = users.id SET users.name = parts.name
  execution: staged dn1/0 dn1/1 dn1/2 dn2/0 dn2/1 dn2/2 dn2/3
  plan:
    direct:
      Plan:
        is_write: true
        lock_clause: FOR UPDATE
    distributed:
      DistributedPlan:
        strategy:
          StagedWrite:
            gathers:
            - Gather:
                name: rows1
                description: parts
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: part
                    outputs:
                    - '`parts`.`id`, int'
                    - '`parts`.`name`, varchar(20)'
                    body: FROM {db}.`parts` WHERE TRUE{reduce}
                    lock: FOR SHARE
                columns:
                - id
                - name
                join_columns:
                - 0
            - Gather:
                name: rows0
                description: users
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: user
                    outputs:
                    - '`users`.`id`, int'
                    - '`users`.`name`, varchar(20)'
                    - '{library}, bigint'
                    body: FROM {db}.`users` WHERE TRUE{reduce}
                    lock: FOR UPDATE
                columns:
                - id
                - name
                - _library
                join_columns:
                - 0
            targets:
            - - users
              - rows0
            sql: UPDATE {rows0} JOIN {rows1} AS `parts` ON parts.id = users.id SET users.name = parts.name
            reason: which rows it writes depends on other libraries
        validation_sql: EXPLAIN UPDATE {db}.`users` JOIN {db}.`parts` ON parts.id = users.id SET users.name = parts.name

- title: An UPDATE of a broadcast table runs on every datanode
  sql: UPDATE kinds SET id = 2 WHERE id = 1
  execution: route
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target: EVERY
            sql: UPDATE kinds SET id = {0} WHERE id = {1}
            is_write: true
            needs_gap_locks: true
        is_write: true
        lock_clause: FOR UPDATE

- title: A DELETE by the parent's key routes
  sql: DELETE FROM items WHERE order_id = 5
  execution: route dn1/2
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
                constraint:
                  KeyConstraint:
                    domain: global index _index_60000 of user, inherited
                    values:
                    - '{0}'
            sql: DELETE FROM {db}.`items` WHERE order_id = {0}
            is_write: true
            can_scatter: true
            can_speculate: true
            ends_with_where: true
        is_write: true
        lock_clause: FOR UPDATE

- title: A DELETE with a global index is staged
  sql: DELETE FROM parts WHERE id = 1
  execution: staged dn2/2
  plan:
    direct:
      Plan:
        is_write: true
        lock_clause: FOR UPDATE
    distributed:
      DistributedPlan:
        strategy:
          StagedWrite:
            gathers:
            - Gather:
                name: rows0
                description: parts
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: part
                        constraint:
                          KeyConstraint:
                            domain: shard key of part
                            values:
                            - '{0}'
                    outputs:
                    - '`parts`.`id`, int'
                    - '`parts`.`kind`, int'
                    - '`parts`.`name`, varchar(20)'
                    - '{library}, bigint'
                    body: FROM {db}.`parts` WHERE (id = {0}){reduce}
                    lock: FOR UPDATE
                columns:
                - id
                - kind
                - name
                - _library
            targets:
            - - parts
              - rows0
            reason: it can change a shard key, a global index or a foreign key that the router keeps
        validation_sql: EXPLAIN DELETE FROM {db}.`parts` WHERE id = {0}

- title: A DELETE with a subquery on another rule is staged
  sql: DELETE FROM items WHERE part_id IN (SELECT id FROM parts)
  execution: staged dn1/0 dn1/1 dn1/2 dn2/0 dn2/1 dn2/2 dn2/3
  plan:
    direct:
      Plan:
        is_write: true
        lock_clause: FOR UPDATE
    distributed:
      DistributedPlan:
        strategy:
          StagedWrite:
            gathers:
            - Gather:
                name: rows1
                description: parts
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: part
                    outputs:
                    - '`id`, int'
                    body: FROM {db}.`parts` WHERE TRUE{reduce}
                    lock: FOR SHARE
                columns:
                - _c0
                join_columns:
                - 0
            - Gather:
                name: rows0
                description: items
                selection:
                  Selection:
                    target:
                      LibraryTarget:
                        rule: user
                    outputs:
                    - '`items`.`order_id`, int'
                    - '`items`.`part_id`, int'
                    - '{library}, bigint'
                    body: FROM {db}.`items` WHERE TRUE{reduce}
                    lock: FOR UPDATE
                columns:
                - order_id
                - part_id
                - _library
                join_columns:
                - 1
            targets:
            - - items
              - rows0
            sql: DELETE FROM {rows0} WHERE part_id IN (SELECT _rows36._c0 AS `id` FROM {rows1} AS _rows36)
            reason: which rows it writes depends on other libraries
        validation_sql: EXPLAIN DELETE FROM {db}.`items` WHERE part_id IN (SELECT id FROM {db}.`parts`)

- title: Assigning a variable for each row is refused
  sql: SELECT @n := @n + 1 FROM users
  execution: error 1235
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
            sql: SELECT @n := @n + {0} FROM {db}.`users`
        pinned_literals:
        - 0
        effects:
          SideEffects:
            variables:
            - '@n'
    refused: shardsql does not support assigning a variable row by row across libraries; use a window function such as ROW_NUMBER(),
      or SELECT ... INTO

- title: A named lock beside a sharded table is refused
  sql: SELECT GET_LOCK(name, 0) FROM users
  execution: error 1235
  plan:
    refused: shardsql does not support GET_LOCK() in a statement on sharded tables; call it in a statement of its own

- title: DEFAULT() over gathered rows is refused
  sql: SELECT GROUP_CONCAT(DEFAULT(name)) FROM users
  execution: error 1235
  plan:
    direct:
      Plan:
        strategy:
          Route:
            target:
              LibraryTarget:
                rule: user
            sql: SELECT GROUP_CONCAT(DEFAULT(name)) FROM {db}.`users`
    refused: shardsql does not support DEFAULT(column) in a query whose rows must be gathered; write the default's value
