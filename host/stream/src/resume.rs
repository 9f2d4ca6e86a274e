//! Matching a cursor to a stream as it is now: what to retract, or why to refuse.

use crate::stream::Reader;
use crate::{Cursor, Cut, Error, Result, Status};

pub(crate) enum Resume {
    /// Go on, after this cut if there is one.
    After(Option<Cut>),
    /// The cursor is from a replica that is ahead of this stream.
    Wait,
}

pub(crate) fn family(reader: Reader<'_>) -> [u8; 4] {
    family_of(reader.status)
}

pub(crate) fn family_of(status: &Status) -> [u8; 4] {
    let [a, b, c, d, ..] = status.schema.seed_digest().0;
    [a, b, c, d]
}

/// Checks a cursor that a client brought.
pub(crate) fn check(reader: Reader<'_>, cursor: &Cursor) -> Result<Resume> {
    let status = reader.status;
    let name = || reader.stream.name().to_owned();
    let holds =
        |position: u64, digest| Ok::<_, Error>(position <= status.length && reader.digest_at(position)? == digest);

    if cursor.stream == status.id {
        let cut = reader.cut_since(cursor.epoch.min(status.epoch))?;
        if cut.as_ref().is_some_and(|cut| cut.sequence < cursor.position) {
            return Ok(Resume::After(cut));
        }
        if cursor.epoch > status.epoch || cursor.position > status.length {
            return Err(Error::CursorAhead { stream: name(), length: status.length });
        }
        if cursor.position > 0 && !holds(cursor.position, cursor.digest)? {
            return Err(Error::CursorDiverged(name()));
        }
        return Ok(Resume::After(cut));
    }

    if cursor.family != family(reader) {
        return Err(Error::CursorForeign(name()));
    }
    let sequence = if holds(cursor.position, cursor.digest)? {
        cursor.position
    } else if holds(cursor.finality.position, cursor.finality.digest)? {
        cursor.finality.position
    } else if cursor.finality.position > status.finality.position {
        // What differs here is not final yet, and may be a fork that this node has still to leave.
        return Ok(Resume::Wait);
    } else {
        return Err(Error::CursorDiverged(name()));
    };
    let mut kept = reader.progress_at(sequence)?;
    // A message pins the chain up to its own block. Past that, only this node's finality does.
    if cursor.finality.mark.is_after(&kept) && cursor.finality.mark.is_after(&status.finality.mark) {
        return Ok(Resume::Wait);
    }
    // The other node's progress may have been on a fork.
    kept.raise(&cursor.finality.mark);
    Ok(Resume::After(Some(Cut { sequence, kept, below_final: false })))
}

/// Moves `cursor` back over `cut`. Returns the part of the cut that its reader must hear of.
pub(crate) fn retract(reader: Reader<'_>, cursor: &mut Cursor, cut: &Cut) -> Result<Option<Cut>> {
    if cut.sequence == 0 {
        // A replay may have changed the seed.
        cursor.digest = reader.status.schema.seed_digest();
        cursor.finality.digest = cursor.digest;
    }
    if cut.sequence >= cursor.position && !cursor.progress.is_after(&cut.kept) {
        return Ok(None);
    }
    if cut.sequence < cursor.position {
        cursor.position = cut.sequence;
        cursor.digest = reader.digest_at(cut.sequence)?;
    }
    cursor.progress.lower(&cut.kept);
    let mut below_final = cursor.finality.mark.lower(&cut.kept);
    if cursor.position < cursor.finality.position {
        (cursor.finality.position, cursor.finality.digest) = (cursor.position, cursor.digest);
        below_final = true;
    }
    Ok(Some(Cut { sequence: cursor.position, kept: cut.kept.clone(), below_final }))
}
