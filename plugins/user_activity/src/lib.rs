//! Joins what users do in an app with what they do on a chain.
//!
//! The input `actions` takes pushed objects such as `{"type":"CommentPosted","user":"0x…","post":7}`.
//! A user is followed from their first action on.

use serde::Deserialize;
use weir_sdk::prelude::*;

sol! { event Transfer(address indexed from, address indexed to, uint256 value); }

#[derive(Deserialize)]
#[serde(tag = "type")]
enum Action {
    CommentPosted { user: Address },
    PostLiked { user: Address },
}

#[derive(Row, Stored, Default)]
#[row(key(user))]
struct Users {
    user: Address,
    comments: u64,
    likes: u64,
    transfers_sent: u64,
    transfers_received: u64,
}

const USERS: Map<Address, Users> = Map::new("users");

fn save(user: &Users, cx: &mut Context) -> Result {
    USERS.set(&user.user, user);
    cx.emit(user)
}

#[weir_sdk::plugin]
fn user_activity(plugin: &mut Plugin) {
    plugin.table::<Users>();
    plugin.chain().on_event(|Transfer { from, to, .. }, _, cx| {
        if let Some(sender) = USERS.get(&from)? {
            save(&Users { transfers_sent: sender.transfers_sent + 1, ..sender }, cx)?;
        }
        if let Some(recipient) = USERS.get(&to)? {
            save(&Users { transfers_received: recipient.transfers_received + 1, ..recipient }, cx)?;
        }
        Ok(())
    });
    plugin.input("actions").on_json(|action: Action, cx| {
        let (Action::CommentPosted { user } | Action::PostLiked { user }) = action;
        let mut row = USERS.get(&user)?.unwrap_or(Users { user, ..Users::default() });
        match action {
            Action::CommentPosted { .. } => row.comments += 1,
            Action::PostLiked { .. } => row.likes += 1,
        }
        save(&row, cx)
    });
}

#[cfg(test)]
mod tests {
    use weir_sdk::testing::{Test, TestBlock};

    use super::*;

    #[test]
    fn transfers_count_for_users_who_have_acted() -> Result {
        let [user, stranger] = [1, 2].map(Address::repeat_byte);
        let transfer = Transfer { from: user, to: stranger, value: U256::ONE };
        let mut test = Test::new(user_activity)?;
        assert!(test.block(TestBlock::new(1).event(Address::ZERO, &transfer))?.is_empty());
        test.push(
            "actions",
            &["CommentPosted", "PostLiked", "PostLiked"].map(|kind| json!({"type": kind, "user": user})),
        )?;
        let rows = test.block(TestBlock::new(2).event(Address::ZERO, &transfer))?.rows::<Users>()?;
        let seen: Vec<_> = rows.iter().map(|row| (row.user, row.comments, row.likes, row.transfers_sent)).collect();
        assert_eq!(seen, [(user, 1, 2, 1)]);
        Ok(())
    }
}
