{{ config(materialized='view') }}

select id, customer_id, cents from {{ ref('orders') }} where status = 'paid'
