// The ids of the changes and markers of a stream.
#pragma once

#include "core/changes/envelope.hpp"
#include "feed/identity.hpp"
#include "pg/values/values.hpp"

#include <charconv>

namespace trickle::relay {

/// What the id of a change, of a schema marker or of a backfill's row says.
struct ChangeName {
    int64 epoch;
    XLogRecPtr commit_lsn;
    core::Xid xid;
    int64 ordinal;
    /// It is from this database, and not from one that this is a copy of.
    bool is_own;

    /// Empty for a snapshot's, or for what is no id.
    static std::optional<ChangeName> of(const char *id);
};

/// A transaction's changes have ids that begin alike. This runs for each, so it avoids printf.
class ChangeIds {
  public:
    ChangeIds() {
        appendStringInfo(text_, "%s:", DatumGetCString(DirectFunctionCall1(uuid_out, feed::instance_id())));
        instance_size_ = text_->len;
    }

    void begin(int64 epoch, const core::TransactionHead &head, std::string_view kind) {
        text_->len = instance_size_;
        add(epoch, 10, ':');
        add(head.commit_lsn >> 32, 16, '/');
        add(head.commit_lsn & PG_UINT32_MAX, 16, ':');
        add(head.xid, 10, ':');
        pg::append(text_, kind);
        prefix_size_ = text_->len;
    }

    Datum of(int64 ordinal) {
        text_->len = prefix_size_;
        add(ordinal, 10, '\0');
        return pg::varlena_datum({text_->data, static_cast<Size>(text_->len - 1)});
    }

  private:
    void add(uint64 number, int base, char separator) {
        char digits[24];
        char *end = std::to_chars(digits, std::end(digits) - 1, number, base).ptr;
        if (base == 16)
            std::transform(digits, end, digits, pg_ascii_toupper);
        *end++ = separator;
        appendBinaryStringInfo(text_, digits, static_cast<int>(end - digits));
    }

    StringInfo text_ = makeStringInfo();
    int instance_size_;
    int prefix_size_ = 0;
};

} // namespace trickle::relay
