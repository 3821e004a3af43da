name: trickle
version: "0.2.0"
config-version: 2
require-dbt-version: ">=1.8.0"
macro-paths: [macros]
