SELECT b.auction, b.price, b.bidder, b.date_time, b.extra
FROM bid b
JOIN (
  SELECT window_end AS closed, max(price) AS highest
  FROM TABLE(TUMBLE(TABLE bid, DESCRIPTOR(date_time), INTERVAL '10' SECOND))
  GROUP BY window_start, window_end
) m ON b.price = m.highest
WHERE b.date_time BETWEEN m.closed - INTERVAL '10' SECOND AND m.closed
