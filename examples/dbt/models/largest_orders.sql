{{ config(materialized='table') }}

select * from {{ ref('paid_orders') }} order by cents desc limit 10
