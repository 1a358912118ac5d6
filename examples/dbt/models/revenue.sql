{{ config(materialized='materialized_view') }}

select customers.name, sum(orders.cents) as cents
from {{ ref('orders') }} as orders
join {{ ref('customers') }} as customers on customers.id = orders.customer_id
where orders.status = 'paid'
group by customers.name
