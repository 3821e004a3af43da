// Calls that are not IMMUTABLE only for want of a label, or through the catalog, a setting, or words such as 'now' in
// their input. The fingerprint covers all but the last, so a stream table can take such a call for a constant one. To
// say so, its operand is wrapped in a *check*, which raises if it meets one of those words. The server folds away a
// check that has nothing to look at.
#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

Node *with_calls_settled(Node *tree);

/// Whether the node is a call that has been.
bool is_settled_call(Node *node);
/// Whether a check in the tree looks at data.
bool checks_input(const void *tree);
/// Leaves the calls with such checks unsettled again, or with `all` every call.
Node *without_checks(Node *tree, bool all);

/// The settings of extensions that the tree's operators read. It loads their libraries.
pg::Vector<const char *> extension_settings_in(const void *tree);
bool is_extension_setting(std::string_view setting);

} // namespace trickle::plan
