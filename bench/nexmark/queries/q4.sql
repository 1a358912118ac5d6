-- The average winning price of each category.
SELECT category, avg(winning) AS average
FROM (
  SELECT a.category, max(b.price) AS winning
  FROM auction a
  JOIN bid b ON a.id = b.auction
  WHERE b.date_time BETWEEN a.date_time AND a.expires
  GROUP BY a.id, a.category
) q
GROUP BY category
