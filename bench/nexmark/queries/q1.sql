-- Prices in another currency.
SELECT auction, bidder, 0.908 * price AS price, date_time, extra
FROM bid
