-- Each bidder's last bid on each auction.
SELECT auction, bidder, price, channel, url, date_time, extra
FROM (
  SELECT *, row_number() OVER (PARTITION BY auction, bidder ORDER BY date_time DESC) AS place
  FROM bid
) q
WHERE place <= 1
