<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE cobar:rule SYSTEM "rule.dtd">
<cobar:rule xmlns:cobar="http://cobar.alibaba.com/">
  <tableRule name="byMember">
    <rule><columns>member_id</columns><algorithm><![CDATA[ runs(${MEMBER_ID}) ]]></algorithm></rule>
  </tableRule>
  <tableRule name="byLogin">
    <rule><columns>login</columns><algorithm>text(${login})</algorithm></rule>
  </tableRule>
  <tableRule name="byRegion">
    <rule><columns>region</columns><algorithm>regions(${region})</algorithm></rule>
  </tableRule>
  <function name="runs" class="com.alibaba.cobar.route.function.PartitionByLong">
    <property name="partitionCount">2,1</property>
    <property name="partitionLength">256,512</property>
  </function>
  <function name="text" class="com.alibaba.cobar.route.function.PartitionByString">
    <property name="partitionCount">2,1</property>
    <property name="partitionLength">256,512</property>
    <property name="hashSlice">:</property>
  </function>
  <function name="regions" class="com.alibaba.cobar.route.function.PartitionByFileMap">
    <property name="fileMapPath">/etc/cobar/regions.txt</property>
    <property name="defaultNode">1</property>
  </function>
</cobar:rule>
