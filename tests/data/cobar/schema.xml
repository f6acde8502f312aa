<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE cobar:schema SYSTEM "schema.dtd">
<cobar:schema xmlns:cobar="http://cobar.alibaba.com/">
  <schema name="market" dataNode="main">
    <table name="offers, bids" dataNode="part$0-2" rule="byMember"/>
    <table name="logins" dataNode="part$0-1, part[2]" rule="byLogin"/>
    <table name="branches" dataNode="part[2],part[0]" rule="byRegion"/>
    <table name="notices" dataNode="main"/>
  </schema>
  <dataNode name="main">
    <property name="dataSource">
      <dataSourceRef>live[0]</dataSourceRef>
      <dataSourceRef>spare[0]</dataSourceRef>
    </property>
  </dataNode>
  <dataNode name="part">
    <property name="dataSource">
      <dataSourceRef>live$1-3</dataSourceRef>
      <dataSourceRef>spare$1-3</dataSourceRef>
    </property>
    <property name="heartbeat">UPDATE beat SET at = NOW() WHERE id = ${(1,10)}</property>
  </dataNode>
  <dataSource name="live" type="mysql">
    <property name="location">
      <location>db1.example.com:3306/market_main</location>
      <location>db1.example.com:3306/market$1-2</location>
      <location>db2.example.com:3307/market3</location>
    </property>
    <property name="user">app</property>
    <property name="password">s3cret</property>
  </dataSource>
  <dataSource name="spare" type="mysql">
    <property name="location">
      <location>db1b.example.com:3306/market_main</location>
      <location>db1b.example.com:3306/market$1-2</location>
      <location>db2b.example.com:3307/market3</location>
    </property>
    <property name="user">app</property>
    <property name="password">s3cret</property>
  </dataSource>
</cobar:schema>
