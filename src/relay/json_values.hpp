#pragma once
#include "pg/json_values.hpp"
namespace trickle::relay {
using pg::json_string;
using pg::json_tree;
using pg::json_array;
using pg::json_object;
using pg::precedes_in_jsonb;
using pg::sorted_json_object;
using pg::jsonb_datum;
using pg::content_of;
using pg::json_text;
using pg::append_json_string;
using pg::JsonType;
using pg::pin_output_settings;
using pg::run_with_output_settings;
}
