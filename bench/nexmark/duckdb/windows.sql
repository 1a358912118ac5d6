-- TUMBLE and HOP over `date_time`, the one column that the queries use them on.
CREATE MACRO tumble(events, time_column, size) AS TABLE
  SELECT *, time_bucket(size, date_time) AS window_start, window_start + size AS window_end
  FROM query_table(events);

CREATE MACRO hop(events, time_column, slide, size) AS TABLE
  SELECT *, time_bucket(slide, date_time) - slide * back AS window_start,
         window_start + size AS window_end
  FROM query_table(events), range((epoch(size) / epoch(slide))::bigint) steps(back);

-- The two templates that name a day and a minute.
CREATE MACRO to_char(moment, template) AS
  strftime(moment, replace(replace(template, 'YYYY-MM-DD', '%Y-%m-%d'), 'HH24:MI', '%H:%M'));
