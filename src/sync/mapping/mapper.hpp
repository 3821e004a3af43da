// A generation's mappings for the changes of one delivery, each compiled when its table first comes.
#pragma once

#include "sync/definition/generation.hpp"

namespace trickle::sync {

class Mapper {
  public:
    /// What it keeps goes in the current context.
    explicit Mapper(const Generation &generation);

    /// How a table stands to what the destination has of it, from best to worst.
    enum class News { Nothing, RowsChanged, MappingChanged };

    struct Entry {
        Oid table;
        News news = News::MappingChanged;
        /// Null if there is any.
        Mapping *mapping;
        uint32 target;
    };

    /// `version` is another number for each shape. Call it within a run_as(), whose settings it pins.
    Entry of(const relay::Table &table, int64 version) { return of(table, version, false); }
    Entry of(const relay::Change &change) { return of(*change.table, change.version, precedes_snapshot(change)); }
    /// Whether it is of a table that is left out, or that came and went while a log's backlog grew.
    bool passes_over(const relay::Change &change) const;

    /// For a SCHEMA marker.
    News judge(const relay::Change &marker);

    bool is_left_out(Oid table) const { return left_out_.contains(table); }
    bool is_in_snapshot(const Target &target) const {
        return !is_left_out(target.table) && !is_kept_by_log(target.table);
    }

    const Settings &settings() const { return settings_; }
    const Targets &targets() const { return targets_; }
    bool is_for_log() const { return (capabilities_ & TRICKLE_IDEMPOTENT_UPSERTS) == 0; }
    bool wants_old_rows() const { return (capabilities_ & TRICKLE_OLD_ROWS) != 0; }

  private:
    bool is_kept_by_log(Oid table) const { return is_for_log() && kept_.contains(table); }
    bool precedes_snapshot(const relay::Change &change) const {
        return generation_.precedes_snapshot(change.number(relay::Change::position));
    }
    Entry of(const relay::Table &table, int64 version, bool is_of_backlog);
    /// Null if the options do not suit the table.
    Mapping *map(const Settings &settings, const relay::Table &table);
    Entry compile(const relay::Table &table);
    Entry compile_for_backlog(relay::Table table);

    const Generation &generation_;
    Settings settings_;
    Targets targets_;
    pg::Vector<Oid> kept_ = targets_.kept_tables();
    pg::Vector<Oid> left_out_ = generation_.left_out();
    uint32 capabilities_;
    bool has_transform_;
    bool is_pinned_ = false;
    MemoryContext context_ = pg::make_context("trickle mappings");
    std::pair<int64, bool> version_ = {};
    pg::Vector<Entry> entries_;
};

} // namespace trickle::sync
