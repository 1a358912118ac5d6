-- One expression a line, over the table in mod.rs.

-- Values in and out
b
r
f
odd
d
n
y
u
j
clock
ts::timestamptz
span
a
1
3000000000
-2147483648
1.50
1e3
.05
99999999999999999999
' 12 '::int
'12x'::int
'99999'::smallint
'1e400'::float8
'0.0001'::real
'123456789'::real
'yes'::bool
'maybe'::bool
'1.005'::numeric(5,2)
'-1e2'::numeric(5,2)
'1000'::numeric(5,2)
'2023-02-29'::date
'0044-03-15 BC'::date
'12345-01-01'::date
'Jan 5, 2024'::date
'05-Jan-2024'::date
'3/1/2024'::date
'20240301'::date
'infinity'::date
'-infinity'::timestamp
'soon'::timestamp
'2024-03-01T10:15:00Z'::timestamptz
'2024-03-01T10:15:00.1234567+05:30'::timestamptz
'2024-03-01 10:15-0800'::timestamptz
'2024-03-01 10:15-08'::timestamp
'2024-07-01 1:15 PM Europe/Paris'::timestamptz
'2024-03-01 24:00'::timestamp
'2024-03-01 25:00'::timestamp
'12:00 AM'::time
'1.5 years 1.5 mons 1.5 weeks ago'::interval
'P1Y2M3DT4H5M6.5S'::interval
'1-2 3 4:05:06'::interval
'-1 days +02:00'::interval
'100 hours'::interval
'90'::interval
'1h30m'::interval
'1 fortnight'::interval
INTERVAL '3' MONTH
INTERVAL '90' DAY
'{"a b", NULL, "NULL", "", "q\"\\", x y }'::text[]
'{1,2'::int[]
'{"z": 1, "aa": [1e2, -0.0, 1.50], "z": "\u00e9\n"}'::jsonb
'{"a": 01}'::jsonb
'[1,]'::jsonb
'"\u0000"'::jsonb
'a\\b\001'::bytea

-- Casts
d::int
f::bigint
f::int
f::numeric
r::numeric
r::float8
n::float8
n::numeric(30,3)
l::int
i::numeric(12,2)
i::numeric(5,2)
b::text
b::int
i::bool
day::timestamp
ts::date
ts::time
ts::timestamp(0)
clock::interval
a::text
a::numeric[]
s::varchar(3)::text
u::text
day::int
(j->'n')::numeric

-- Arithmetic
i + 1
i - 1
i2 + i2
i2 * 2
i / 2
i % 3
i / 0
10 / i
l + i
l * 2
-i
-d
-odd
abs(d)
abs(n)
abs(i)
r + r
r * 2
f / 3
f / 0
odd * 0
odd - odd
f * 1e300::float8
d + 1
d * i
d * d
d * 0.2
d * (1 - d) * (1 + d)
d % 2
d + f
d + '1.005' -- value
d / 3 -- value
1 / d -- value
i / 7.0 -- value
n + d -- value
n * d -- value
n / 7 -- value
n % 2 -- value
d / 0
i + '1'
i + NULL
s + 1
i & 6
i | 1
i # 1
~i
i << 1
l >> 2
mod(i, 4)
div(d, 2)
round(d)
round(d, 1)
round(d, 4)
round(d, -1)
round(n, 3)
round(f)
round(i)
round(i, 2)
round(d / 3, 2)
trunc(d, 1)
floor(d)
ceil(d)
ceil(f)
sign(d)
sqrt(abs(f))
sqrt(abs(d)) -- value
sqrt(f)
power(id, 2)
2 ^ id
power(d, 2) -- value
ln(id)
ln(i2)
log(100)
exp(id)
gcd(i, 21)
width_bucket(f, 0, 5, 10)

-- Comparison and choice
i > 0
i = l
d > 0.5
d = '19.99'
d > '0.499'
d < 1000000000000
d = n
r = 1.5
odd > 1e300
odd = odd
odd = 0
odd IN (0, 'NaN')
s < 'a'
s = 1
u = 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'
b = 't'
day < ts
day >= '2021-01-03'
ts < DATE '2024-01-01' + INTERVAL '1 month'
span = '1 day'
span > INTERVAL '30 days'
a = '{1,2,3}'
a < ARRAY[7, 1]
a IS DISTINCT FROM '{}'
i IS NOT DISTINCT FROM NULL
b IS NOT TRUE
b IS UNKNOWN
NOT b
b AND i > 0
b OR NULL
i BETWEEN 0 AND 7.5
d NOT BETWEEN 0.05 AND 20
i IN (7, 0)
i NOT IN (7, NULL)
i IN (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, NULL)
s IN ('ásia', '')
(i, id) = (7, 1)
(i, id) < (7, 2)
(id, s) IN ((2, 'ásia'), (4, 'x'))
CASE WHEN i <> 0 THEN 10 / i END
CASE WHEN b THEN 1 WHEN i < 0 THEN 2.5 ELSE d END -- value
CASE i WHEN 7 THEN 'seven' WHEN 0 THEN 'zero' ELSE s END
CASE WHEN b THEN day ELSE '2000-01-01' END
CASE WHEN b THEN 1 ELSE s END
CASE WHEN i THEN 1 END
coalesce(i, 10 / (id - 1), 0)
coalesce(d, 0) -- value
coalesce(s, 'none')
coalesce(NULL, a, '{9}')
nullif(i, 0)
greatest(i, id, NULL)
least(d, 1.25)
greatest(odd, 0)

-- Text
s || '!' || id
s || b
length(s)
octet_length(s)
length(y)
upper('abc' || id)
lower(s)
substr(s, 2, 3)
substring(s FROM 0 FOR 3)
substring(s FROM '[a-z]+')
substr(s, 2, -1)
left(s, -2)
right(s, 3)
right(s, -3)
position('s' IN s)
trim(' a ')
trim(LEADING 'He' FROM s)
rtrim(s, 'a2')
lpad(s, 6, 'xy')
rpad(id::text, 3)
repeat(s, 2)
replace(s, 'l', 'LL')
replace(s, '', 'x')
split_part(s, ' ', 2)
split_part(s, ' ', -1)
starts_with(s, 'He')
concat(s, i, b, d)
concat_ws('-', s, i)
format('%s %I %L %% %1$s', i, 'A b', s)
initcap('hello wORLD')
reverse(s)
translate(s, 'lo', '1')
ascii(s)
chr(64 + id)
md5(s)
encode(y, 'hex')
decode('YWJj', 'base64')
to_hex(id * 100)
y || y
s LIKE 'H%'
s LIKE '_sia'
s NOT ILIKE '%world'
s LIKE 'a\_b\%%'
s LIKE 'a!_b%' ESCAPE '!'
s LIKE ANY (ARRAY['H%', '%2'])
s SIMILAR TO '(H|a)%[0-9d]'
s ~ '\d+$'
s !~* '^hello\y'
s ~ '('
regexp_replace(s, '(l+)(o)', '\2\1')
regexp_replace(s, '[aeiou]', '', 'gi')
regexp_match(s, '([a-z]), (W)')
regexp_split_to_array(s, '[ ,]+')

-- Dates and times
day + 1
day - DATE '2000-01-01'
day + span
day - INTERVAL '1' YEAR
day + clock
ts + span
ts - span
ts + '1 day'
ts - day
ts - '2000-01-01'
clock + span
clock - TIME '12:00'
span + span
-span
span * 1.5
span / 7
id * INTERVAL '1 hour'
justify_interval(span)
justify_hours(span)
age(ts, TIMESTAMP '2001-04-10 12:00')
extract(year FROM day)
extract(epoch FROM day)
extract(epoch FROM ts)
extract(second FROM ts)
extract(milliseconds FROM ts)
extract(hour FROM clock)
extract(dow FROM ts)
extract(doy FROM day)
extract(week FROM day)
extract(isoyear FROM day)
extract(quarter FROM ts)
extract(century FROM ts)
extract(epoch FROM span)
extract(day FROM span)
date_part('minute', ts)
date_part('epoch', ts)
date_part('fortnight', ts)
date_trunc('hour', ts)
date_trunc('week', ts)
date_trunc('quarter', ts)
date_trunc('month', day)
date_trunc('hour', span)
date_trunc('day', ts::timestamptz, 'America/New_York')
date_bin('15 minutes', ts, '2001-01-01')
date(ts)
ts AT TIME ZONE 'America/New_York'
ts::timestamptz AT TIME ZONE 'Asia/Kolkata'
ts AT TIME ZONE 'Mars/Olympus'
to_timestamp(id * 1.5)
make_date(2024, id, 29)
make_timestamp(2024, id, 1, 2, 3, 4.5)
make_interval(days => id, mins => 90)
to_char(ts, 'YYYY-MM-DD HH24:MI:SS.MS')
to_char(ts, 'yyyy-MM-dd')
to_char(day, 'FMDay, FMDDth Mon YY "week" IW Q')
to_char(ts, 'MONTH day HH12:MI am DDD D')
to_char(span, 'HH24:MI')
to_char(d, '9,990.0')
to_char(d, 'FM999.99')
to_char(id, '000')
to_char(i, '999')
to_date('05 Dec 2000', 'DD Mon YYYY')
to_date('20241301', 'YYYYMMDD')
to_timestamp('2024-03-01 01:15:30.5 PM', 'YYYY-MM-DD HH12:MI:SS.MS AM')

-- jsonb
j -> 'b'
j ->> 'a'
j ->> 'n'
j -> 'b' -> 1
j -> -1
j ->> 1
j #> '{b,2}'
j #>> '{b,2,c}'
j['b'][0]
jsonb_extract_path_text(j, 'b', '1')
j @> '{"b": [2.5]}'
j @> '"a"'
j ? 'a'
j ?| ARRAY['z', 's']
j || '{"a": 1}'
j = '{}'
jsonb_typeof(j)
jsonb_array_length(j)
jsonb_strip_nulls(j)
'{"a": 1, "b": 2}'::jsonb - 'a'
jsonb_set('{"a": [1, 2]}', '{a,-1}', j)
jsonb_set('{"a": {}}', '{a,b}', '5')
'{"a": [1, 2]}'::jsonb #- '{a,0}'
to_jsonb(s)
to_jsonb(a)
to_jsonb(ts::timestamptz)
to_jsonb(odd)
to_jsonb(y)
jsonb_build_object('id', id, 's', s, 'j', j, 'd', d)
jsonb_build_array(b, day, NULL)

-- Arrays
ARRAY[i, id]
ARRAY[s, 'x']
ARRAY[]::int[]
a[2]
t.a[0]
a[2:3]
a[:1]
a || id
0 || a
a || a
a || '{9}'
ARRAY['a'] || s
array_append(a, NULL)
cardinality(a)
array_length(a, 1)
array_position(a, 7)
array_remove(a, 2)
a @> '{1,3}'
a && ARRAY[0, 7]
id = ANY (a)
id <> ALL (a)
id < ANY (a)
i = ANY ('{7,0}')
array_to_string(a, ',')
array_to_string(a, ',', '?')
string_to_array(s, ' ')

-- Empty matches, classes and braces
regexp_replace(s, 'l*', '<\&>', 'g')
regexp_count(s, 'l*')
regexp_replace('a[b]&c~', '[[&&~~]', '-', 'g')
regexp_replace('a]1[', '[^][:digit:]]', '-', 'g')
regexp_replace('x{a}' || s, '{a}|l{2}', '-', 'g')
regexp_replace('1٣x', '[\d]|\D$', '-', 'g')
regexp_match(s, '(x)?([A-Z])(.)', CASE WHEN id > 1 THEN 'i' WHEN id = 1 THEN 'c' END)

-- A CASE that tests one value
CASE WHEN lower(s) = 'ásia' THEN id WHEN lower(s) IN ('', 'x') THEN 10 / id WHEN lower(s) IS NULL THEN -1 END
CASE WHEN extract(hour FROM ts) BETWEEN 8 AND 18 THEN s WHEN extract(hour FROM ts) <= 1 OR extract(hour FROM ts) >= 20 THEN 'night' ELSE 'other' END
CASE WHEN i <> 0 THEN CASE 14 / i WHEN 2 THEN id WHEN -4 THEN -id ELSE 0 END END
CASE WHEN i = 0 THEN 0 WHEN id = 2 THEN 1 WHEN 7 / i = 1 THEN 2 END

-- Rare spellings and values
interval '-1:30.5'
time '12:34.5'
to_char(timestamp '0044-03-15 BC', 'YYYY YY BC')
to_char(CASE WHEN id = 2 THEN 'infinity' ELSE ts END, 'YYYY')
'1'::jsonb::boolean
d::numeric(4,1)
d::numeric(3,1)
(d - 1)::numeric(3,0)
to_jsonb(id * 4) > '5'
j < '[1, 2]'
to_jsonb(d) BETWEEN '-10' AND '100'
greatest(to_jsonb(id * 4), '5', NULL)
least(j, '12')

-- JSON paths
jsonb_path_query_array(j, '$.b[*]')
jsonb_path_query_array(j, '$[*]')
jsonb_path_query_array(j, '$.*')
jsonb_path_query_array(j, '$.**')
jsonb_path_query_array(j, '$.b.c')
jsonb_path_query_array(j, 'strict $.b')
jsonb_path_query_array(j, 'strict $.b', '{}', true)
jsonb_path_query_array(j, '$[0, 2 to 5, last]')
jsonb_path_query_array(j, '$.b[*] ? (@ > 1)')
jsonb_path_query_array(j, '$.b ? (@ >= $least && !(@ == 2))', '{"least": 1}')
jsonb_path_query_array(j, '$ ? (@.a starts with "x" || exists (@.z)).n')
jsonb_path_query_array(j, '$[*] ? (@ like_regex "^A" flag "i")')
jsonb_path_query_array(j, '$[*] ? ((@ > 0) is unknown)')
jsonb_path_query_array(j, '$.b[*] ? (@.c == null)')
jsonb_path_query_array(j, '$ ? (@.n > 450000000000000000000)."a"')
jsonb_path_query_array(j, '$.size()')
jsonb_path_query_array(j, '$[*].type()')
jsonb_path_query_array(j, '$.b[0')
jsonb_path_query_array(j, '$ ? (@ == $missing)')
jsonb_path_query_first(j, '$.b[1]')
jsonb_path_exists(j, '$.b[2].c')
jsonb_path_match(j, '$.b[*] > 2')
j @? '$[*] ? (@ == "a")'
j @? 'strict $.b'
j @@ '$.a == 1'
