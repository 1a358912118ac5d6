CREATE TABLE region (
  r_regionkey int, r_name text, r_comment text,
  PRIMARY KEY (r_regionkey)
);
CREATE TABLE nation (
  n_nationkey int, n_name text, n_regionkey int, n_comment text,
  PRIMARY KEY (n_nationkey)
);
CREATE TABLE supplier (
  s_suppkey int, s_name text, s_address text, s_nationkey int, s_phone text,
  s_acctbal numeric(15,2), s_comment text,
  PRIMARY KEY (s_suppkey)
);
CREATE TABLE part (
  p_partkey int, p_name text, p_mfgr text, p_brand text, p_type text, p_size int,
  p_container text, p_retailprice numeric(15,2), p_comment text,
  PRIMARY KEY (p_partkey)
);
CREATE TABLE partsupp (
  ps_partkey int, ps_suppkey int, ps_availqty int, ps_supplycost numeric(15,2), ps_comment text,
  PRIMARY KEY (ps_partkey, ps_suppkey)
);
CREATE TABLE customer (
  c_custkey int, c_name text, c_address text, c_nationkey int, c_phone text,
  c_acctbal numeric(15,2), c_mktsegment text, c_comment text,
  PRIMARY KEY (c_custkey)
);
CREATE TABLE orders (
  o_orderkey bigint, o_custkey int, o_orderstatus text, o_totalprice numeric(15,2),
  o_orderdate date, o_orderpriority text, o_clerk text, o_shippriority int, o_comment text,
  PRIMARY KEY (o_orderkey)
);
CREATE TABLE lineitem (
  l_orderkey bigint, l_partkey int, l_suppkey int, l_linenumber int, l_quantity numeric(15,2),
  l_extendedprice numeric(15,2), l_discount numeric(15,2), l_tax numeric(15,2),
  l_returnflag text, l_linestatus text, l_shipdate date, l_commitdate date, l_receiptdate date,
  l_shipinstruct text, l_shipmode text, l_comment text,
  PRIMARY KEY (l_orderkey, l_linenumber)
);
