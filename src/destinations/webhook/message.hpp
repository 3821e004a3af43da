// The body, the id and the signature of a request, by the Standard Webhooks specification.
#pragma once

#include "destinations/progress.hpp"

#include <optional>

namespace trickle::destination::webhook {

/// The DELETE of a row with no key has its old row either way.
enum class OldRows { Kept, LeftOut };

struct Message {
    /// The same records always make the same message.
    Message(const Host &host, const TrickleBatch &batch, Records records, OldRows old_rows);

    /// As an item of the header webhook-signature.
    std::string signature(std::string_view key, std::string_view timestamp) const;

    std::string body;
    /// It changes with the body, and has no dot.
    std::string id;
};

/// Empty unless the secret is "whsec_" and 24 to 64 bytes in base64.
std::optional<std::string> key_of(std::string_view secret);

} // namespace trickle::destination::webhook
