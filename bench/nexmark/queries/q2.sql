-- The bids of some auctions.
SELECT auction, price
FROM bid
WHERE mod(auction, 123) = 0
