-- The auctions with the most bids in the last ten seconds, every two seconds.
WITH counts AS (
  SELECT auction, window_start, window_end, count(*) AS num
  FROM HOP(bid, date_time, INTERVAL '2' SECOND, INTERVAL '10' SECOND)
  GROUP BY auction, window_start, window_end
)
SELECT c.auction, c.num
FROM counts c
JOIN (
  SELECT window_start, window_end, max(num) AS most
  FROM counts
  GROUP BY window_start, window_end
) m ON c.window_start = m.window_start AND c.window_end = m.window_end AND c.num >= m.most
